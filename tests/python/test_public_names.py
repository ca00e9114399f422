"""What the package exports."""

import ringfeed


def test_every_error_class_is_exported():
    def below(kind):
        return {kind}.union(*map(below, kind.__subclasses__()))

    ours = {each for each in below(ringfeed.Error) if each.__module__.startswith("ringfeed")}
    assert {each.__name__ for each in ours if each.__name__[0] != "_"} <= set(ringfeed.__all__)
