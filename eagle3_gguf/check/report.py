"""This module formats the result of `check`, as JSON and as text."""

import shlex
from typing import Any

from eagle3_gguf.check.run import Findings
from eagle3_gguf.check.scoring import SCORED_DEPTH
from eagle3_gguf.loading.speed_comparison import describe_figures

_SETTING_PHRASES = {"taps": "The taps are", "rope_base": "The RoPE base is"}
_HOW_OFTEN = {"mismatched": "almost never", "weak": "seldom"}


def as_json(
    findings: Findings, drafter: str, target: str, against_default: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the report as a JSON object. `drafter` and `target` are the names to show for the pair."""
    command = ["eagle3-gguf", "convert", drafter, "--target", target, *findings.fix.flags()]
    faults = [{"setting": each.setting, "is": each.now, "should_be": each.better} for each in findings.faults]
    return {
        "drafter": drafter,
        "target": target,
        "verdict": findings.verdict,
        "positions": findings.score.positions,
        "acceptance_by_depth": findings.score.by_depth,
        "acceptance_length": findings.score.length,
        "plain_tokens_per_second": findings.plain_speed,
        "tokens_per_second": findings.speed,
        "speedup": findings.speed / findings.plain_speed,
        "against_default": against_default,
        "is_draft_model": findings.is_draft_model,
        "faults": faults,
        "fix": shlex.join(command) if faults else None,
        "fixed_acceptance_length": findings.fixed and findings.fixed.length,
        "not_tried": [] if findings.tried_rope else ["rope_base"],
        "template_fix": findings.template_remedy,
        "template_acceptance_length": findings.with_other_template and findings.with_other_template.length,
    }


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.10g}" if isinstance(value, float) else ", ".join(map(str, value))


def _format_comparison(comparison: dict[str, Any]) -> str:
    if "problem" in comparison:
        return f"Against the default: not measured. {comparison['problem']}"
    return (
        f"Against the default, {comparison['default']}: {comparison['speedup']:.2f}x, "
        f"{comparison['outcome']} (on shorter answers: {describe_figures(comparison)})"
    )


def _explain_low_acceptance(how_often: str, *, is_draft_model: bool) -> str:
    if is_draft_model:
        return (
            f"This draft model is {how_often} right. It may not know the language or the subject of these "
            "prompts. Try a model of the target's own family, or train a drafter with `eagle3-gguf train`."
        )
    return (
        f"This drafter is {how_often} right, and no other setting fixes that. Either it needs more training, "
        "on prompts like these, or it was trained for another model. If it comes from `eagle3-gguf train`, "
        "raise --collect-minutes and --fit-minutes."
    )


def format_report(report: dict[str, Any]) -> str:
    """Formats the object that `as_json` returns for people to read."""
    rates = "  ".join(f"{rate:.0%}" for rate in report["acceptance_by_depth"])
    lines = [
        f"Acceptance at depths 1 to {SCORED_DEPTH}: {rates}, over {report['positions']:,} positions",
        f"Acceptance length: {report['acceptance_length']:.2f} tokens a pass, with chains of {SCORED_DEPTH}",
        f"Speed-up here: {report['speedup']:.2f}x ({report['tokens_per_second']:.1f} tokens a second, and "
        f"{report['plain_tokens_per_second']:.1f} with --no-draft)",
        *([_format_comparison(comparison)] if (comparison := report.get("against_default")) else []),
        "",
    ]
    for fault in report["faults"]:
        name = _SETTING_PHRASES.get(fault["setting"], f"{fault['setting']} is")
        lines.append(
            f"Fault: {name} {_format_value(fault['is'])}, and should be {_format_value(fault['should_be'])}."
        )
    if report["fix"]:
        lines += [
            f"This raises the acceptance length to {report['fixed_acceptance_length']:.2f}:",
            "",
            f"  {report['fix']}",
            "",
        ]
    if report["template_fix"]:
        length = report["template_acceptance_length"]
        lines.append(
            f"Fault: Another chat template raises the length to {length:.2f}. {report['template_fix']}"
        )
    if how_often := _HOW_OFTEN.get(report["verdict"]):
        lines.append(_explain_low_acceptance(how_often, is_draft_model=report.get("is_draft_model", False)))
    if report["not_tried"]:
        lines.append(
            "Its RoPE is scaled, so other bases were not tried. Convert with --rope-base, and compare."
        )
    if report["verdict"] == "sound":
        lines.append("The drafter suits this target: no other setting that was tried does clearly better.")
    return "\n".join(lines).rstrip()
