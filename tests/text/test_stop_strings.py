import random

from tercet_scheduler.text.stop_strings import StopScanner


def reference(chunks, stops, num_exempt, keep_stop):
    """Looks at the whole text after each character."""
    text = "".join(chunks)
    for end in range(len("".join(chunks[:num_exempt])) + 1, len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if keep_stop else end - len(stop)], stop
    return text, None


def test_the_scanner_agrees_with_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(shortest, longest):
        return "".join(rng.choices("ab🧪", k=rng.randint(shortest, longest)))

    for _ in range(5000):
        stops = [word(1, 5) for _ in range(rng.randint(0, 3))]
        chunks = [word(0, 3) for _ in range(8)]
        num_exempt, keep_stop = rng.randint(0, 4), rng.random() < 0.5
        scanner, shown = StopScanner(stops, keep_stop=keep_stop), ""
        for index, chunk in enumerate(chunks):
            shown += scanner.push(chunk, may_stop=index >= num_exempt)
            if scanner.found:
                break
        assert (shown + scanner.flush(), scanner.found) == reference(chunks, stops, num_exempt, keep_stop)


def test_only_what_might_begin_a_stop_is_held_and_it_is_released_on_a_mismatch():
    scanner = StopScanner(["<end>"], keep_stop=False)
    shown = [scanner.push(chunk, may_stop=True) for chunk in ("a<", "en", "try<", "end", ">b")]
    assert shown == ["a", "", "<entry", "", ""]
    assert scanner.found == "<end>"
