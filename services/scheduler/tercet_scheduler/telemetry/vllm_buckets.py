"""The bounds of vLLM's histograms. A query that sums over both servers, or names a bound, needs the same."""

REQUEST_SECONDS = (
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_SECONDS = (0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
FIRST_TOKEN_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_SECONDS, 160, 640, 2560)
TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SECONDS)
TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))  # Cut at the model's context.
PREEMPTIONS = (1, 2, 3, 4, 5, 10, 20)
