"""The groups of settings, and the commands that take each."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    commands: tuple[str, ...]


_KV_WORKERS = ("prefill-worker", "decode-worker")
_WORKERS = (*_KV_WORKERS, "embed-worker")
_SERVICES = ("serve", "frontend", "router", *_WORKERS)
_OPERATING = ("status", "drain", "role", "autoscale")
FILE = Section("Config file", (*_SERVICES, "autoscale", "replay", "doctor"))
MODEL = Section("Model", ("serve", "run", "frontend", *_WORKERS, "doctor", "LLM"))
CLUSTER = Section("Local cluster", ("serve", "doctor"))
HTTP = Section("Frontend", ("serve", "frontend", "doctor"))
ROUTER = Section("Router", ("serve", "frontend", "router", "replay", "doctor"))
ADMISSION = Section("Admission", ("serve", "frontend", "router", "doctor"))
EVENTS = Section("KV events", ("serve", "frontend", "router", *_KV_WORKERS, "replay", "doctor"))
ENGINE = Section("Engine", ("serve", "run", *_KV_WORKERS, "doctor", "LLM"))
TRANSFER = Section("KV transfer", ("serve", *_KV_WORKERS, "doctor"))
ADOPTED = Section("vLLM and llama.cpp", ("serve", *_KV_WORKERS, "doctor"))
SIZE = Section("Threads and context", ("serve", "run", *_WORKERS, "doctor", "LLM"))
SPLIT = Section("Several ranks", ENGINE.commands)
NODES = Section("Several hosts", _KV_WORKERS)
TIERS = Section("KV tiers", ("serve", "run", *_KV_WORKERS, "doctor"))
RPC = Section("gRPC", ("router", *_WORKERS))
WORKER = Section("Worker address", _WORKERS)
PROCESS = Section("Process", (*_SERVICES, "autoscale", "doctor"))
DISCOVERY = Section("Discovery and event bus", (*_SERVICES, "doctor"))
TRUST = Section("Trust between services", (*_SERVICES, "doctor"))
DRAIN = Section("Draining", ("serve", "frontend", *_WORKERS, "doctor"))
ACCESS = Section("Access to the API", HTTP.commands)
ADMIN = Section("Admin key", ("serve", "frontend", *_OPERATING, "doctor"))
API_KEY = Section("API key", (*ADMIN.commands, "run"))
SIZING = Section("Targets and pool sizes", ("autoscale", "replay"))
AUTOSCALER = Section("Autoscaler", ("autoscale",))
CLIENT = Section("Client", _OPERATING)


@dataclass(frozen=True, slots=True)
class Doc:
    section: Section
    text: str
    flag: str | None = None  # When it is not the field's name.
    aliases: tuple[str, ...] = ()  # Flags only: Kubernetes sets BATON_PORT by itself.
    is_secret: bool = False
