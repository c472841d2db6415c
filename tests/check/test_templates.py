"""`check` tries another chat template only where the one in use looks wrong."""

from eagle3_gguf import Engine
from eagle3_gguf.check.templates import other_template
from tests.support.gguf_files import edit_gguf


def test_another_template_is_tried_only_where_special_tokens_are_missing(tiny, plain, tmp_path):
    bare = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    (file := tmp_path / "bare.jinja").write_text(bare)
    assert other_template(plain.prompter) is None
    with Engine(tiny.target, no_draft=True, chat_template_file=file) as engine:
        assert "Leave out" in other_template(engine.prompter).remedy
    with Engine(
        edit_gguf(tiny.target, tmp_path / "t.gguf", {"tokenizer.chat_template": bare}), no_draft=True
    ) as engine:
        assert other_template(engine.prompter).prompter.tokenize("Hi") == plain.tokenize("Hi")
