"""Random generators: the global ones and a dataset's own, drawn from always or seldom."""

from .part import Part, Promise

TORCH_DRAW = "torch.rand((), dtype=torch.float64{}).item()"


def always(name, draw, **fields):
    return Part(name, draw, is_random=True, **{"cache": Promise.SAME_OR_ERROR} | fields)


def seldom(name, draw, **fields):
    """Such a call costs a miss, and the others still hit."""
    return Part(name, f"{draw} if index % 12 == 5 else None", is_random=True, **fields)


DRAWS = [
    always("global_random", "random.random()"),
    always("global_numpy", "np.random.random()"),
    always("global_torch", TORCH_DRAW.format("")),
    always(
        "other_bit_generator",
        "np.random.uniform()",
        top="np.random.set_bit_generator(np.random.PCG64(1))",
    ),
    always("own_random", "self.python_rng.random()", init="self.python_rng = random.Random(1)"),
    always("own_numpy", "self.rng.random()", init="self.rng = np.random.default_rng(2)"),
    always(
        "own_torch",
        TORCH_DRAW.format(", generator=self.generator"),
        init="self.generator = torch.Generator().manual_seed(3)",
        needs_fork=True,  # torch's own loader hangs if it has to pickle a Generator.
    ),
    always(
        "generator_of_a_transform",
        'self.augment["train"][0]()',
        top="""
class Jitter:
    def __init__(self):
        self.R = np.random.RandomState(4)

    def __call__(self):
        return self.R.random_sample()""",
        init='self.augment = {"train": [lib.Jitter()]}',
    ),
    always(
        "generator_of_a_module",
        "lib.NOISE.normal()",
        top="NOISE = np.random.Generator(np.random.Philox(5))",
    ),
    always(
        "generator_in_a_closure",
        "lib.angle()",
        top="def make_angle(rng):\n    return lambda: rng.gauss(0, 1)\n\n\n"
        "angle = make_angle(random.Random(6))",
    ),
    always(
        "generator_far_down_a_list",
        'self.policies[-1]["rng"].random()',
        init='self.policies = [{"p": n} for n in range(6000)] + [{"rng": random.Random(7)}]',
        share=Promise.SAME_OR_ERROR,
    ),
    always(
        "rare_augmentation",
        "self.coin.random() if self.coin.random() < 0.04 else None",
        init="self.coin = np.random.default_rng(8)",
    ),
    seldom("retry_with_jitter", "random.uniform(0, 1)"),
    seldom("seldom_numpy", "np.random.standard_normal()"),
    seldom("seldom_torch", TORCH_DRAW.format("")),
    seldom("seldom_own", "self.dice.random()", init="self.dice = np.random.default_rng(9)"),
    always(
        "seeded_in_each_worker",
        "random.random() + np.random.random()",
        worker_init="random.seed(torch.initial_seed() + worker)\n"
        "np.random.seed(torch.initial_seed() % 2**32)",
    ),
    always(
        "generator_of_each_worker",
        "self.workers_rng.random()",
        worker_init="owner.workers_rng = np.random.default_rng(torch.initial_seed())",
        auto=Promise.SAME,
    ),
    always(
        "generator_on_first_use",
        """
if self.lazy_rng is None:
    self.lazy_rng = random.Random(torch.initial_seed())
self.lazy_rng.random()""",
        init="self.lazy_rng = None",
        auto=Promise.SAME_OR_ERROR,
        resume=Promise.NONE,
    ),
    always(
        "opencv_noise",
        "float(cv2.randu(np.zeros(4), 0, 1).sum())",
        worker_init="cv2.setRNGSeed(torch.initial_seed() % 2**31)",
        cache=Promise.NONE,
        resume=Promise.NONE,
        needs_module="cv2",
    ),
]
