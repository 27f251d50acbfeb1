"""Seeded malformed input: damaged bytes, and valid protobuf messages with meaningless values."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field

FLOATS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e-320, 1e308, 0.5]
_VALUES = {
    Field.TYPE_DOUBLE: FLOATS,
    Field.TYPE_FLOAT: FLOATS,
    Field.TYPE_BOOL: [False, True],
    Field.TYPE_UINT32: [0, 1, 7, 2**31 - 1, 2**31, 2**32 - 1],
    Field.TYPE_UINT64: [0, 1, 2**63, 2**64 - 1],
    Field.TYPE_SINT64: [0, -1, -(2**63), 2**63 - 1],
    # None of these is a valid address, so none can cause a connection.
    Field.TYPE_STRING: ["", "same", "same", "\0", "%s\n", "é" * 5000, "[" * 5000, "[]", "null"],
    Field.TYPE_BYTES: [b"", b"x", b"x" * 17, b"x" * 16_001],
}


def corrupt_bytes(random, valid):
    """Random bytes, or `valid` cut short, damaged or continued."""
    at = random.randrange(len(valid) + 1)
    tail = random.randbytes(random.choice([1, 20, 5000]))
    return random.choice([tail, valid[:at], valid[:at] + tail, valid + tail])


def corrupt_message(random, message, rate):
    """Give about this share of its fields, at any depth, values that no service would send."""
    for field in message.DESCRIPTOR.fields:
        value, kind = getattr(message, field.name), field.message_type
        if kind and not kind.GetOptions().map_entry:
            if not field.is_repeated:
                if message.HasField(field.name) or random.random() < rate:
                    corrupt_message(random, value, rate)
            else:
                if value and random.random() < rate:
                    value.add().CopyFrom(value[0])
                for each in value:
                    corrupt_message(random, each, rate)
        elif random.random() < rate:
            pool = _VALUES[kind.fields_by_name["value"].type if kind else field.type]
            if kind:
                key_type = kind.fields_by_name["key"].type
                keys = ["traceparent"] if key_type == Field.TYPE_STRING else _VALUES[key_type]
                value[random.choice([*value, *keys])] = random.choice(pool)
            elif field.is_repeated:
                value[:] = [random.choice(pool)] * random.choice([0, 1, 33, 1000])
            else:
                setattr(message, field.name, random.choice(pool))
    return message
