"""Bad files and arguments end the command with one message, and never with an abort."""

import os
import shutil

import pytest

from tests.support import tiny_models
from tests.support.commands import assert_refused, run_cli
from tests.support.gguf_files import edit_gguf
from tests.support.systems import needs_posix

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 17356688\n"


class TestBadInput:
    def test_a_cut_download(self, tiny, generate, tmp_path):
        (tmp_path / "cut.gguf").write_bytes(tiny.target.read_bytes()[:-5000])
        assert_refused(generate("Hi", model=tmp_path / "cut.gguf"), "cut short", "download it again")
        folder = shutil.copytree(tiny.good_folder, tmp_path / "drafter")
        os.truncate(folder / "model.safetensors", 5000)
        assert_refused(generate("Hi", draft=folder), "model.safetensors is cut short", "download it again")

    def test_a_git_lfs_pointer(self, tiny, generate, tmp_path):
        folder = shutil.copytree(tiny.good_folder, tmp_path / "drafter")
        for path in (folder / "model.safetensors", tmp_path / "model.gguf"):
            path.write_text(LFS_POINTER)
        assert_refused(generate("Hi", model=tmp_path / "model.gguf"), "Git LFS pointer", "git lfs pull")
        assert_refused(run_cli("convert", folder, "--target", tiny.target, cwd=tmp_path), "git lfs pull")

    def test_a_drafter_for_another_target(self, tiny, generate, tmp_path):
        other = tiny_models.target(hidden_size=96).save(tmp_path / "other")
        cache = {"EAGLE3_GGUF_CACHE": tmp_path / "cache"}
        for draft in (tiny.good, tiny.good_folder):
            assert_refused(
                generate("Hi", model=other, draft=draft, env=cache), f"another target than {other}"
            )
        assert not os.listdir(tmp_path / "cache")

    def test_swapped_arguments(self, tiny, generate, tmp_path):
        assert_refused(generate("Hi", model=tiny.good, draft=tiny.target), "swapped", "-md")
        assert_refused(run_cli("convert", tiny.folder, "--target", tiny.target), "not an EAGLE-3 drafter")
        assert_refused(run_cli("generate", "Hi", "-m", tiny.good_folder), "is a drafter", "-md")
        for source in (tiny.folder, tiny.target):
            assert_refused(run_cli("convert", source, "--target", tiny.good_folder, cwd=tmp_path), "swapped")
        assert not os.listdir(tmp_path)

    def test_a_model_newer_than_the_engine(self, tiny, generate, tmp_path):
        newer = edit_gguf(tiny.target, tmp_path / "a.gguf", architecture="llama9")
        assert_refused(generate("Hi", model=newer), "llama9", "newer than the pinned", "Update")
        newer = edit_gguf(tiny.target, tmp_path / "b.gguf", {"tokenizer.ggml.pre": "future"})
        assert_refused(generate("Hi", model=newer), "future", "newer than the pinned")

    def test_a_prompt_past_the_context(self, generate):
        assert_refused(generate("word " * 40, "-c", 64), "context of 64", "raise -c")

    def test_a_context_past_the_memory(self, generate, tmp_path):
        deep = tiny_models.target(num_hidden_layers=64, num_key_value_heads=4, head_dim=512).save(
            tmp_path / "deep"
        )
        assert_refused(generate("Hi", "-c", 1 << 24, "--no-draft", model=deep), "GB", "Lower -c")

    @needs_posix("limit on the size of a process's files")
    @pytest.mark.parametrize("room", [1000, 50_000])
    def test_a_full_disk(self, tiny, tmp_path, room):
        import resource

        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

        done = run_cli("convert", tiny.random_folder, "--target", tiny.target, cwd=tmp_path, preexec_fn=limit)
        assert_refused(done, "disk is full", "Free some space")
        assert not os.listdir(tmp_path)

    def test_an_output_that_would_destroy_something(self, tiny, tmp_path):
        target = shutil.copy(tiny.target, tmp_path / "target.gguf")
        assert_refused(
            run_cli("convert", tiny.good_folder, "--target", target, "-o", target), "would be lost"
        )
        assert target.read_bytes() == tiny.target.read_bytes()

    @needs_posix("named pipes among its files")
    def test_an_output_that_is_a_pipe(self, tiny, tmp_path):
        os.mkfifo(pipe := tmp_path / "pipe")
        done = run_cli("convert", tiny.good_folder, "--target", tiny.target, "-o", pipe)
        assert_refused(done, "not a regular file")

    def test_an_output_folder_that_is_not_there(self, tiny, tmp_path):
        for source, output in ((tiny.folder, "absent/"), (f"{tiny.folder}:Q4_K_M", "absent/x.gguf")):
            assert_refused(
                run_cli("convert", source, "-o", output, cwd=tmp_path), ".gguf: its folder does not"
            )
        assert not os.listdir(tmp_path)

    def test_a_word_long_enough_to_overflow_the_tokenizers_stack(self, tiny, generate, tmp_path):
        model = edit_gguf(tiny.target, tmp_path / "t.gguf", {"tokenizer.ggml.pre": "gpt-4o"})
        assert_refused(generate(model=model, stdin=b"z" * 199_000), "has 1990", "raise -c")
        assert_refused(generate(model=model, stdin=b" " * 200_001), "unbroken run", "200000")

    def test_no_target(self, tiny, tmp_path):
        assert_refused(run_cli("convert", tiny.good_folder, cwd=tmp_path), "--target")

    @pytest.mark.parametrize(
        ("arguments", "phrase"),
        [
            ([], "prompt is empty"),
            (["Hi", "-f", "prompt.txt"], "two prompts"),
            (["-f", "absent.txt"], "absent.txt"),
            (["Hi", "-m", "models/absent.gguf"], "Cannot find the model"),
            (["Hi", "-m", "."], "no config.json"),
            (["Hi", "-m", __file__], "not a GGUF"),
            (["Hi", "--chain", 0], "--chain"),
            (["Hi", "--draft-window", 3], "--draft-window"),
            (["Hi", "--show-drafts", "--json"], "--show-drafts"),
            (["Hi", "-t", 9999], "-t"),
            (["Hi", "-ngl", "most"], "-ngl"),
            (["Hi", "--top-p", 2], "--top-p"),
        ],
    )
    def test_mistaken_arguments(self, generate, tmp_path, arguments, phrase):
        assert_refused(generate(*arguments, cwd=tmp_path), phrase)
