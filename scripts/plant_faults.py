"""Plants each usual fault in the bundled drafter, and shows what `eagle3-gguf check` says."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from eagle3_convert import Overrides
from eagle3_convert.rewiring import rewire
from eagle3_gguf.models.defaults import EXAMPLE_DRAFTER

FAULTS = {
    "none": Overrides(),
    "taps one later": Overrides(taps=(3, 16, 28)),
    "taps one earlier": Overrides(taps=(1, 14, 26)),
    "the last tap one earlier": Overrides(taps=(2, 15, 26)),
    "norm_before_residual": Overrides(norm_before_residual=True),
    "norm_output": Overrides(norm_output=True),
    "RoPE base 10000": Overrides(rope_base=10000),
    "taps one later, and norm_output": Overrides(taps=(3, 16, 28), norm_output=True),
}
TEMPLATES = {
    "Llama 3's chat template": (
        "<|start_header_id|>user<|end_header_id|>\n\n{{ messages[-1].content }}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{{ '' }}"
    ),
    "Mistral's chat template": "[INST] {{ messages[-1].content }} [/INST]",
}


def check(name: str, *arguments: object) -> None:
    started = time.perf_counter()
    command = [sys.executable, "-m", "eagle3_gguf", "check", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout or sys.exit(done.stderr))
    found = [f"{fault['setting']} {fault['should_be']}" for fault in report["faults"]]
    mended = report["fixed_acceptance_length"] or report["template_acceptance_length"]
    print(
        f"{name}: status {done.returncode} in {time.perf_counter() - started:.0f} s, over "
        f"{report['positions']} positions; speed-up {report['speedup']:.2f}; acceptance length "
        f"{report['acceptance_length']:.2f}{f' to {mended:.2f}' if mended else ''}; "
        f"{', '.join(found) or report['template_fix'] or 'no finding'}",
        flush=True,
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, fault in FAULTS.items():
            rewire(EXAMPLE_DRAFTER, planted := Path(folder, "planted.gguf"), fault)
            check(name, "-md", planted)
        for name, source in TEMPLATES.items():
            (template := Path(folder, "wrong.jinja")).write_text(source)
            check(name, "-md", EXAMPLE_DRAFTER, "--chat-template-file", template)


if __name__ == "__main__":
    main()
