"""A 30 Hz camera with a quick viewer and a slow one. Each sees fresh frames, at its own pace."""

import argparse
import multiprocessing
import os
import statistics
import time

import ringfeed


def view(stream: str, name: str, seconds_a_frame: float) -> None:
    ages, skipped = [], 0
    with ringfeed.Subscriber(stream) as camera:
        while True:
            try:
                frame = camera.latest()
            except ringfeed.EndOfSequence:
                break
            ages.append(time.monotonic() - frame["taken"])
            skipped += camera.last_skipped
            time.sleep(seconds_a_frame)  # In place of a model.
    age = 1000 * statistics.median(ages)
    print(f"The {name} viewer saw {len(ages)} frames, {age:.1f} ms old, and skipped {skipped}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=90)
    frames = parser.parse_args().frames
    stream = f"camera-{os.getpid()}"
    viewers = [
        multiprocessing.Process(target=view, args=(stream, *each))
        for each in (("quick", 0), ("slow", 0.1))
    ]
    # The stream lasts while anyone has it open, so this one keeps it for a viewer that is late.
    with ringfeed.Publisher(stream) as camera, ringfeed.Subscriber(stream):
        for viewer in viewers:
            viewer.start()
        for number in range(frames):
            time.sleep(1 / 30)
            with camera.reserve({"image": ((1080, 1920, 3), "uint8")}) as frame:
                frame["image"][:] = number % 256
                frame["taken"] = time.monotonic()
        camera.close()
        for viewer in viewers:
            viewer.join()


if __name__ == "__main__":
    main()
