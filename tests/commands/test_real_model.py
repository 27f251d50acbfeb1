"""SmolLM2 through real processes and the official client, against transformers in fp32."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.model import Batch, Span
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.runtime.model_files import find_model
from baton.runtime.settings import DEFAULT_MODEL
from support.engines import needs_ucx
from support.kernels import weights_of
from support.processes import await_rest, serving, workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MAX_TOKENS = 24
NEAR_TIE = 0.05  # Between the two best logits. fp16 KV moves that gap by up to 0.01.
STORY = "The runner passed the baton at the bend, and the crowd rose to its feet. "
QUESTIONS = [
    "What is the capital of France?",
    "What is 2 + 2?",
    "What is gravity?",
    "What is water made of?",
    "List the months of the year.",
    "Write a SQL query that counts users.",
    "What does CPU stand for?",
    "Translate 你好 into English.",
    "Translate 'good morning' into Spanish.",
    "Write hello world in C.",
    "What is the largest planet in the solar system?",
    f"{STORY * 20}\nWhat did the runner pass?",
]


def as_chat(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def expected():
    """For each question: its token count, the reply's, and the reply."""
    folder = find_model(DEFAULT_MODEL, weights=True).path
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = {}
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(
            as_chat(question), add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(
            **inputs,
            max_new_tokens=MAX_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, second = torch.cat(output.logits).topk(2).values.T
        prompt, reply = output.sequences[0].tensor_split([inputs["input_ids"].shape[1]])
        assert (best - second).min() > NEAR_TIE, question
        answers[question] = len(prompt), len(reply), tokenizer.decode(reply, True)
    return answers


def client_of(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", max_retries=0)


def stream_chat(client, question):
    *chunks, last = client.chat.completions.create(
        model="SmolLM2-135M-Instruct",
        messages=as_chat(question),
        temperature=0,
        max_tokens=MAX_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return last.id, (last.usage.prompt_tokens, last.usage.completion_tokens, text)


@pytest.mark.parametrize("transport", [None, "tcp", pytest.param("ucx", marks=needs_ucx)])
def test_greedy_text_is_that_of_transformers(expected, transport):
    disaggregated = "--disaggregation", "always", "--kv-transport", transport
    with serving(*(disaggregated if transport else ("--prefill", 0))) as (_, http):
        with client_of(http) as client, ThreadPoolExecutor(4) as threads:
            ids, answers = zip(
                *threads.map(lambda q: stream_chat(client, q), expected), strict=True
            )
        assert list(answers) == list(expected.values())
        records = [http.get(f"/admin/requests/{id_}").json() for id_ in ids]
        assert {(r["transport"], r["fallback"]) for r in records} == {(transport, None)}


def test_a_long_prompt_is_transferred_once_and_then_cached():
    body = {"prompt": list(range(1000, 1500)), "max_tokens": 8, "temperature": 0}
    with serving("--disaggregation", "always") as (_, http):
        replies = [http.post("/v1/completions", json=body).json() for _ in range(2)]
        first, second = (http.get(f"/admin/requests/{r['id']}").json()["tokens"] for r in replies)
        assert (first["prompt"], first["transferred"], first["cached"]) == (500, 496, 0)
        assert (second["transferred"], second["cached"]) == (0, 496)
        assert replies[0]["choices"] == replies[1]["choices"]
        await_rest(http)
        assert [worker["blocks"]["cached"] for worker in workers(http)] == [31, 31]


@pytest.mark.parametrize(
    "split",
    ["--tensor-parallel-size=3", "--pipeline-parallel-size=2", "--kv-cache-distributed-size=2"],
)
def test_a_split_gives_the_same_greedy_text_alone_and_disaggregated(expected, split):
    with serving(split, "--device=cpu") as (_, http), client_of(http) as client:
        for mode, questions in ("never", QUESTIONS[:2]), ("always", QUESTIONS[-2:]):
            assert http.patch("/admin/router", json={"disaggregation": mode}).is_success
            with ThreadPoolExecutor() as threads:
                ids, answers = zip(
                    *threads.map(partial(stream_chat, client), questions), strict=True
                )
            assert list(answers) == [expected[question] for question in questions]
            record = http.get(f"/admin/requests/{ids[-1]}").json()
            assert (record["tokens"]["transferred"] > 300) == (mode == "always")


@pytest.fixture(scope="module")
def passages():
    """Of Python's own manual: their tokens, and the log probabilities after each in fp32."""
    folder = find_model(DEFAULT_MODEL, weights=True).path
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = (" ".join(topics[name].split()) for name in ("objects", "exceptions"))
    tokens = [tokenizer.encode(text)[:320] for text in texts]
    with torch.no_grad():
        return tokens, model(torch.tensor(tokens)).logits.flatten(0, 1).log_softmax(-1)


@pytest.mark.parametrize(("quantization", "bound"), [(None, 1e-4), ("int8", 0.01)])
def test_the_mean_kl_from_fp32_is_small(passages, quantization, bound):
    tokens, expected = passages
    spec, weights = weights_of(find_model(DEFAULT_MODEL, weights=True))
    memory = KvMemory(KvLayout.of(spec, 320, "float16"), len(tokens))
    model = NativeModel(choose_kernels().library, spec, weights, memory, 2, quantization)
    batch = Batch.of([Span(row, 0, [block], True) for block, row in enumerate(tokens)])
    hidden = model.embed(batch)
    model.run(batch, hidden, spec.all_stages)
    actual = torch.from_numpy(model.logits(hidden)).log_softmax(-1)
    divergence = torch.nn.functional.kl_div(
        actual, expected, reduction="batchmean", log_target=True
    )
    print(f"mean KL {divergence:.2g}")
    assert divergence < bound


def test_gpt2_gives_the_greedy_text_of_transformers():
    name, prompts = "openai-community/gpt2", ["The capital of France is", "def main():", STORY * 3]
    folder = find_model(name, weights=True).path
    tokenizer, oracle = (k.from_pretrained(folder) for k in (AutoTokenizer, AutoModelForCausalLM))
    with serving(name, "--disaggregation", "always") as (_, http):
        for prompt in prompts:
            inputs = tokenizer(prompt, return_tensors="pt")
            output = oracle.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
            reply = client_of(http).completions.create(
                model=name, prompt=prompt, max_tokens=MAX_TOKENS, temperature=0
            )
            assert prompt + reply.choices[0].text == tokenizer.decode(output[0], True)
        assert all(worker["blocks"]["cached"] for worker in workers(http))
