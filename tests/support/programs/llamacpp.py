"""Real llama-server processes, on the default model."""

import json
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
from tokenizers import Tokenizer

from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.model import DEFAULT_MODEL
from support.inputs import ggufs
from support.processes import started
from support.programs.servers import find_conda_program, free_ports
from support.waiting import wait_for

TWO_SLOTS = "-np", "2", "-c", "1024"


def write_default_model(path):
    from transformers import AutoModelForCausalLM

    folder = find_model(DEFAULT_MODEL, weights=True).path
    keys = ggufs.tokenizer_keys(Tokenizer.from_file(str(folder / "tokenizer.json")), pre="smollm")
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    own = {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    keys["{}.rope.freq_base"] = float(oracle.config.rope_parameters["rope_theta"])
    return ggufs.convert(oracle, path, ["Q8_0"], keys | {"tokenizer.chat_template": template})


def command(gguf, sizes=TWO_SLOTS):
    program = find_conda_program("llama-server", "llama.cpp=9222=cpu*")
    return [program, "-m", str(gguf), "-t", "1", "--poll", "0", *sizes, "--cache-ram", "0"]


@dataclass
class LlamaServer:
    popen: subprocess.Popen
    url: str
    port: int

    def complete(self, prompt, n_predict, **fields):
        body = {"prompt": prompt, "n_predict": n_predict, "temperature": 0, "return_tokens": True}
        return httpx.post(f"{self.url}/completion", json=body | fields, timeout=120).json()


@contextmanager
def llama_server(gguf, port=None, sizes=TWO_SLOTS):
    (program, *flags), port = command(gguf, sizes), port or free_ports(1)[0]
    with started(*flags, "--metrics", "--port", port, program=program) as process:
        url = f"http://127.0.0.1:{port}"

        def is_healthy():
            assert process.popen.poll() is None, process.log
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", verify=False).is_success

        wait_for(is_healthy)
        yield LlamaServer(process.popen, url, port)
