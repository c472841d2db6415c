"""The command, in a process of its own, so that an abort would show."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time

import pytest

import tiny_models
from support import COMMAND, assert_refused, edit_gguf, read_gguf, run_cli
from systems import WINDOWS, needs_posix, sends_signals

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 17356688\n"


@pytest.fixture
def generate(tiny):
    def run(*arguments, model=tiny.target, draft=tiny.good, **options):
        return run_cli("generate", "-m", model, "-md", draft, "-t", 1, "-n", 30, *arguments, **options)

    return run


def test_text_goes_to_stdout_and_one_line_to_stderr(generate, plain):
    done = generate("Hello", "--temp", 0, "--stock-kernels", "--chain", 3)
    assert done.stdout == plain.generate("Hello", temperature=0, max_tokens=30).text + "\n"
    (summary,) = done.stderr.splitlines()
    assert "30 tokens" in summary
    assert "by depth" in summary


def test_show_drafts_colours_accepted_drafts_and_changes_nothing_else(generate, drafting):
    done = generate("Hello", "--temp", 0, "--chain", 4, "--show-drafts")
    pieces = list(drafting.stream("Hello", temperature=0, max_tokens=30))
    green = re.compile("\x1b\\[32m(.*?)\x1b\\[0m", re.DOTALL)
    assert (
        green.findall(done.stdout)
        == [p.text[: p.drafted_characters] for p in pieces if p.drafted_characters]
        != []
    )
    assert green.sub(r"\1", done.stdout) == pieces[-1].result.text + "\n"


def test_json_and_the_sampling_flags(generate, plain):
    options = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "repeat_penalty": 1.2, "seed": 7}
    flags = [part for key, value in options.items() for part in ("--" + key.replace("_", "-"), value)]
    reply = json.loads(generate("Hello", *flags, "--system", "Be brief.", "--chain", 2, "--json").stdout)
    expected = plain.generate("Hello", max_tokens=30, system="Be brief.", **options)
    assert (reply["text"], reply["tokens"], reply["finish_reason"]) == (
        expected.text,
        expected.tokens,
        "length",
    )
    assert reply["prompt_tokens"] == expected.prompt_tokens
    stats = reply["stats"]
    assert len(stats["acceptance_by_depth"]) == 2
    assert stats["acceptance_length"] == 1 + stats["draft_n_accepted"] / stats["rounds"]
    assert min(stats["tokens_per_second"], stats["prompt_tokens_per_second"], stats["draft_n"]) > 0
    assert json.loads(generate("Hello", "--no-draft", "--json").stdout)["stats"]["draft_n"] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_file_or_stdin(generate, plain, tmp_path, encoding):
    expected = plain.generate("Héllo\n\nthere", raw=True, temperature=0, max_tokens=30)
    (tmp_path / "my prompt.txt").write_bytes(data := "Héllo\r\n\r\nthere\r\n".encode(encoding))
    for arguments, stdin in ((["-f", tmp_path / "my prompt.txt"], b""), ([], data)):
        reply = json.loads(generate(*arguments, "--raw", "--temp", 0, "--json", stdin=stdin).stdout)
        assert (reply["prompt_tokens"], reply["tokens"]) == (expected.prompt_tokens, expected.tokens)


def test_a_template_file_and_a_stop_string(generate, plain, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfQ: {{ messages[0].content }}\r\nA:\r\n")
    text = plain.generate("Q: Hi\nA:", raw=True, temperature=0, max_tokens=30).text
    stop = next(character for character in text[5:] if character.isalpha())
    done = generate("Hi", "--chat-template-file", tmp_path / "chat.jinja", "--temp", 0, "--stop", stop)
    assert done.stdout == text[: text.index(stop)] + "\n"


def test_a_gguf_is_known_by_its_magic(tiny, generate, tmp_path):
    model, draft = (
        shutil.copy(tiny.target, tmp_path / "sha256-0a1b"),
        shutil.copy(tiny.good, tmp_path / ("sha256-2c3d" if WINDOWS else "sha256:2c3d")),
    )
    assert json.loads(generate("Hi", "--json", model=model, draft=draft).stdout)["stats"]["draft_n"] > 0


def test_a_changed_folder_is_converted_again(generate, tmp_path):
    replies = []
    for seed in (0, 5):
        folder = tiny_models.target(seed=seed).save(tmp_path / "target")
        replies.append(json.loads(generate("Hi", "--temp", 0, "--json", model=folder).stdout)["tokens"])
    assert replies[0] != replies[1]
    (folder / "training.log").write_text("not part of the checkpoint")
    assert "Converting" not in generate("Hi", model=folder).stderr


def test_the_commands_that_convert_prints_run(tiny, tmp_path):
    folder = shutil.copytree(tiny.good_folder, tmp_path / "it's $a drafter")
    target = tiny_models.target(max_position_embeddings=128).save(tmp_path / "target")
    done = run_cli("convert", folder, "--target", target, cwd=tmp_path)
    ours, conversion, server = (
        shlex.split(line) for line in done.stdout.splitlines() if line.startswith("  ")
    )
    assert "acceptance length" in run_cli(*ours[1:], cwd=tmp_path).stderr
    assert run_cli(*conversion[1:], cwd=tmp_path).returncode == 0
    assert server[:2] + server[3:4] + server[5:] == [
        "llama-server",
        "-m",
        "-md",
        "--spec-type",
        "draft-eagle3",
    ]
    assert [read_gguf(tmp_path / server[at])[0]["general.architecture"] for at in (2, 4)] == [
        "llama",
        "eagle3",
    ]


@pytest.fixture
def endless(tiny):
    arguments = ["generate", "Hi", "-m", tiny.target, "-md", tiny.good, "-c", 100_000, "-t", 1, "--temp", 0]
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.read(20)
        yield process
        process.kill()


@sends_signals
def test_ctrl_c_stops_generation_quietly(endless):
    endless.send_signal(signal.SIGINT)
    assert b"Traceback" not in endless.communicate(timeout=60)[1]
    assert endless.returncode == 130


@needs_posix("EPIPE, so a closed pipe looks like any failed write")
def test_a_closed_pipe_stops_generation_quietly(endless):
    endless.stdout.close()
    assert b"Error" not in endless.stderr.read()
    assert endless.wait(60) == 1


@sends_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interrupted_conversion_leaves_nothing(tmp_path, name):
    number = signal.Signals[name]
    source = tiny_models.target(intermediate_size=16384).save(tmp_path / "target")
    (output := tmp_path / "out").mkdir()
    with subprocess.Popen(
        [*COMMAND, "convert", f"{source}:Q4_K_M", "-o", output], stderr=subprocess.PIPE
    ) as process:
        while not any(output.iterdir()) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, os.listdir(output)) == (128 + number, [])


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
