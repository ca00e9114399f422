"""A sweep of learning rates. Each trial is a process, and the trials make each batch only once.

They need no server and no common parent, so you can as well start each by itself:

    python sweep.py 0.1 & python sweep.py 0.01
"""

import argparse
import multiprocessing

import torch

import ringfeed.torch

CLASSES, SIDE, EPOCHS = 4, 32, 3


class Bands:
    """Each image has a faint band whose place is its class, under new noise whenever it is read."""

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        # Shrinking a large picture takes time, as decoding and augmenting would.
        image = torch.nn.functional.avg_pool2d(torch.randn(1, 8 * SIDE, 8 * SIDE), 8)
        label = index % CLASSES
        image.chunk(CLASSES, dim=1)[label].add_(0.05)
        return image.flatten(), label


def trial(rate: float, shared: bool = True) -> tuple[list[float], int]:
    """Returns the loss of each step, and how many batches came from the other trials."""
    torch.set_num_threads(1)
    loader = ringfeed.torch.DataLoader(
        Bands(),
        batch_size=16,
        shuffle=True,
        num_workers="auto",
        shared=shared,
        generator=torch.Generator().manual_seed(0),  # Only trials with equal seeds share.
    )
    weights, losses = torch.zeros(SIDE * SIDE, CLASSES, requires_grad=True), []
    for _ in range(EPOCHS):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(images @ weights, labels)
            (gradient,) = torch.autograd.grad(loss, weights)
            weights.data -= rate * gradient
            losses.append(loss.item())
    return losses, loader.stats()["shared_batches"]


def report(rate: float) -> None:
    losses, taken = trial(rate)
    line = f"rate {rate}: loss {losses[-1]:.6f}, {taken} of {len(losses)} batches from other trials"
    print(line + "\n", end="")  # One write, so that the trials' lines do not mix.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rates", nargs="*", type=float, default=[0.01, 0.1, 1.0])
    trials = [
        multiprocessing.Process(target=report, args=(rate,)) for rate in parser.parse_args().rates
    ]
    for each in trials:
        each.start()
    for each in trials:
        each.join()
    if any(each.exitcode for each in trials):
        raise SystemExit("A trial failed.")


if __name__ == "__main__":
    main()
