"""A drafter's mask_embedding.pt replaces one row of its copy of the target's embedding."""

import pytest
import torch

from eagle3_convert import Eagle3Error, convert_drafter
from eagle3_gguf.reference.block_folder import load_block_reference
from tests.support import tiny_blocks
from tests.support.block_drafters import drive, errors, opened, reference_of, tables_of

MASK = 287
VECTOR = torch.randn(64, generator=torch.Generator().manual_seed(0)).bfloat16()


def saved(tiny, folder, **changes):
    tiny_blocks.dflash(tiny.model).save(folder)
    torch.save({"mask_token_id": MASK, "embedding": VECTOR} | changes, folder / "mask_embedding.pt")
    return folder


@pytest.mark.parametrize("as_gguf", [True, False])
def test_the_drafter_reads_the_trained_vector(tiny, tmp_path, as_gguf):
    folder, target = saved(tiny, tmp_path / "d"), tiny.target if as_gguf else tiny.model.save(tmp_path / "t")
    convert_drafter(folder, target, tmp_path / "d.gguf", "f32")
    with opened(tiny.target, tmp_path / "d.gguf") as drafter:
        rounds = drive(drafter, gains=(3, 2))
    embedding, head = tables_of(tiny.model)
    patched = load_block_reference(folder, embedding.index_put((torch.tensor(MASK),), VECTOR.float()), head)
    assert (
        errors(patched, rounds)[:, 0].max()
        < 0.02
        < errors(reference_of(folder, tiny.model), rounds)[:, 0].min()
    )


@pytest.mark.parametrize("changes", [{"mask_token_id": 5}, {"embedding": VECTOR[1:]}, {"embedding": 3}])
def test_a_file_that_does_not_fit_is_refused(tiny, tmp_path, changes):
    with pytest.raises(Eagle3Error, match=r"mask_embedding\.pt .* must hold"):
        convert_drafter(saved(tiny, tmp_path / "d", **changes), tiny.target, tmp_path / "d.gguf")
