PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n",
    "1, 1, 2, 3, 5, 8,",
    "Q: What is 17 + 25?\nA:",
    "Dear hiring manager,\n\nI am writing to",
    "🧪 naïve 한국어 🧪 naïve",
    "La cuisine française est connue pour",
    "SELECT name, COUNT(*) FROM orders",
    '{"name": "Ada", "born":',
    "Photosynthesis is the process by which",
    "A",
    "   leading spaces and\ttabs",
    "<html>\n<head>\n<title>",
    "Ingredients:\n- 2 eggs\n- 200 g flour\n-",
    "To be, or not to be, that is the",
    "中国的首都是",
    "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\n",
    "The derivative of x^3 + 2x with respect to x is",
    # Longer than one prefill chunk.
    " ".join(f"On day {day} the crew sailed {day * 7 % 31} miles." for day in range(1, 50)) + " On day 50",
]

PASSAGE = (
    "The ferry leaves the north pier at seven, calls at two small islands, and reaches the harbour town "
    "well before noon. Tickets are sold on board, and bicycles travel free."
)
# The model goes on to quote the passage and then ends its turn. Both ways of drafting foresee most of that.
QUOTING = (
    f"<|im_start|>user\nRepeat this text exactly: {PASSAGE}<|im_end|>\n"
    "<|im_start|>assistant\nThe ferry leaves"
)
# It goes on repeating this one for as long as it is let.
LOOPING = " ".join([PASSAGE] * 3)
