"""What several test files need."""

import json
import math
import os
import subprocess
import sys

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from eagle3_gguf.config.sampling import Sampling
from eagle3_gguf.decoding.planning.cost_curve import MAX_PASS
from eagle3_gguf.decoding.planning.costs import MAX_DEPTH, CostModel
from eagle3_gguf.decoding.planning.decisions import Costs
from eagle3_gguf.decoding.sequence import TokenSequence
from eagle3_gguf.decoding.stopping import StoppingText
from eagle3_gguf.decoding.verify import Target
from eagle3_gguf.drafters.tree import ROOT, Tree
from eagle3_gguf.llama.batch import Batch
from eagle3_gguf.text.prompt_files import PromptCase

COMMAND = [sys.executable, "-m", "eagle3_gguf"]
PROMPT = [40, 77, 130, 9, 201, 55, 18, 99, 250, 64, 33, 120]

# The cost of a pass over n tokens.
CURVES = {
    "flat": lambda n: 1 + 0.004 * (n - 1),  # a GPU
    "linear": lambda n: 1 + 0.6 * (n - 1),  # llama.cpp's CPU kernels
    "stepped": lambda n: 1 if n == 1 else 0.8 + 0.5 * math.ceil(n / 8),  # Metal
    "steep": lambda n: n**0.95,  # a mixture of experts
    "ours": lambda n: max(0.93 + 0.07 * n, 0.27 * n),
}


def costs_of(curve, draft=0.05, **others):
    return Costs([math.inf, *map(CURVES[curve], range(1, MAX_PASS + 1))], [draft] * MAX_DEPTH, **others)


class FixedCosts(CostModel):
    """Ignores the clock."""

    curve = "flat"

    def costs(self, context, may_insist=True):
        return costs_of(self.curve)

    def in_units(self, seconds):
        return None

    def time_pass(self, size, seconds):
        pass


def run_cli(*arguments, stdin=b"", env=None, command=COMMAND, **options):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        timeout=300,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_refused(done, *phrases):
    """One message with the given phrases, and neither a traceback nor an abort."""
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]
    for phrase in phrases:
        assert phrase in message


def read_gguf(path):
    """Metadata and tensors, by way of the gguf package rather than our own reader."""
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def write_gguf(path, fields, tensors, **options):
    writer = gguf.GGUFWriter(path, fields["general.architecture"], **options)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in fields.items():
        if value is not None and key != "general.architecture":
            adders.get(type(value), writer.add_array)(key, value)
    for name, array in tensors.items():
        if array is not None:
            quantised = gguf.GGMLQuantizationType.Q8_0 if array.dtype == np.uint8 else None
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edit_gguf(source, path, fields=None, tensors=None, architecture=None, **options):
    """A changed copy of an F32 or Q8_0 GGUF. None removes an entry."""
    old_fields, old_tensors = read_gguf(source)
    if architecture:
        prefix = old_fields["general.architecture"] + "."
        old_fields = {key.replace(prefix, f"{architecture}."): value for key, value in old_fields.items()}
        old_fields["general.architecture"] = architecture
    arrays = {name: tensor.data for name, tensor in old_tensors.items()}
    return write_gguf(path, old_fields | (fields or {}), arrays | (tensors or {}), **options)


def arithmetic_of(path):
    """All of a GGUF but its notes on where it came from."""
    fields, tensors = read_gguf(path)
    kept = {
        key: each
        for key, each in fields.items()
        if key not in ("general.name", "eagle3.dialect", "eagle3.tap_rule")
    }
    return kept, {
        name: (each.tensor_type, each.data.shape, each.data.tobytes()) for name, each in tensors.items()
    }


def transformers_pass(folder, tokens):
    """Logits, and the input of each layer and of the final norm."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    last = []  # transformers gives that state only after the final norm
    model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)
    return output.logits[0].numpy(), [state[0].numpy() for state in (*output.hidden_states[:-1], *last)]


def decode_all(context, tokens, start=0, lane=0):
    """Logits for every token, from one pass."""
    batch = Batch()
    batch.extend(tokens, start, [lane], output=True)
    context.decode(batch)
    return np.array([context.logits(row) for row in range(len(tokens))])


def random_tree(random, root, size):
    tree = Tree([root])
    for token in random.choice(np.arange(3, 259), size - 1, replace=False):
        tree.add(int(random.integers(len(tree))), int(token), random.uniform())
    return tree


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= ROOT else []


def random_cases(count, seed=0):
    random = np.random.default_rng(seed)
    texts = ("".join(map(chr, random.integers(97, 123, random.integers(3, 30)))) for _ in range(count))
    return [PromptCase("", text, f"Line {number}") for number, text in enumerate(texts, 1)]


def greedy_sequence(model, prompt, answer_length=500, slot=0):
    return TokenSequence(
        model, prompt, Sampling(temperature=0), StoppingText(), len(prompt) + answer_length, slot
    )


def greedy(engine, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"temperature": 0, "max_tokens": 60} | options)


def watch_plans(monkeypatch):
    """A list that gains every plan that a target verifies."""
    seen, verify = [], Target.verify
    monkeypatch.setattr(Target, "verify", lambda self, plans: seen.extend(plans) or verify(self, plans))
    return seen


def chat_of(text="Hi", **fields):
    return {"model": "any", "messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def saying(text):
    """A grammar that leaves a model nothing else to say."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"
