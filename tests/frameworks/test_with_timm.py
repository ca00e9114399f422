import pytest
from frameworks_rig import through_ringfeed, with_stock_loader

pytest.importorskip("timm", reason="timm is not installed")

import train_timm as example

import ringfeed.torch


def carrying(steps):
    return through_ringfeed(steps, steps * 8 * 3 * 48 * 48)


def test_install_gives_the_stock_losses_also_when_resumed(tmp_path):
    expected = with_stock_loader(example.train, str(tmp_path))
    assert len(expected) == 8
    with carrying(8):
        assert example.main(str(tmp_path)) == expected

    expected = with_stock_loader(example.train, str(tmp_path), 0)
    with carrying(4):
        assert example.main(str(tmp_path), "0") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"use_multi_epochs_loader": True}, {"use_prefetcher": False, "persistent_workers": False}],
    ids=str,
)
def test_the_other_loaders_give_the_stock_losses(tmp_path, options):
    expected = with_stock_loader(example.train, str(tmp_path), **options)
    with carrying(8), ringfeed.torch.install():
        assert example.train(str(tmp_path), **options) == expected
