"""Actors play with the newest weights, and a learner trains on their episodes. One actor crashes.

The weights go out on a stream, so no actor slows the learner. The episodes to play are tasks in a
queue that redelivers, so the one that the crashed actor had is played by another.
"""

import contextlib
import multiprocessing
import os
import signal

import numpy as np

import ringfeed

FEATURES = 8192
EPISODES = 60
BEST = np.linspace(-1, 1, FEATURES, dtype=np.float32)


def act(
    stream: str, tasks: ringfeed.JoinableQueue, episodes: ringfeed.Queue, crashes: bool
) -> None:
    learner = ringfeed.Subscriber(stream)
    policy = learner.latest()
    for seed in iter(tasks.get, None):
        if crashes:
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            policy = learner.latest(timeout=0)
        noise = np.random.default_rng(seed).normal(0, 0.1, FEATURES).astype(np.float32)
        target = policy["weights"] + 0.5 * (BEST - policy["weights"]) + noise
        episodes.put({"seed": seed, "target": target, "version": policy["version"]})
        tasks.task_done()


def main() -> None:
    stream = f"weights-{os.getpid()}"
    tasks, episodes = ringfeed.JoinableQueue(redeliver=True), ringfeed.Queue(maxsize=2)
    for seed in range(EPISODES):
        tasks.put(seed)
    weights = np.zeros(FEATURES, np.float32)

    with ringfeed.Publisher(stream) as publisher:
        publisher.send({"weights": weights, "version": 0})
        actors = [
            multiprocessing.Process(target=act, args=(stream, tasks, episodes, nth == 0))
            for nth in range(3)
        ]
        actors[0].start()
        actors[0].join()
        for actor in actors[1:]:
            actor.start()

        seeds = set()
        for version in range(1, EPISODES + 1):
            episode = episodes.get(timeout=60)
            seeds.add(episode["seed"])
            weights += 0.5 * (episode["target"] - weights)
            publisher.send({"weights": weights, "version": version})
        tasks.join()
        for _ in actors[1:]:
            tasks.put(None)
        for actor in actors:
            actor.join()

    print(f"{len(seeds)} of {EPISODES} episodes were played, though an actor was killed with one.")
    print(f"The mean error fell from 0.50 to {np.abs(weights - BEST).mean():.2f}.")


if __name__ == "__main__":
    main()
