"""`tercet generate`."""

from tercet_cli.client_commands.shared import (
    connect,
    image_part,
    json_line,
    print_reply,
    request_options,
    system_messages,
    user_message,
)
from tercet_cli.command_settings import GenerateSettings
from tercet_cli.errors import UsageError
from tercet_common.dataclass_flags import Values, from_values


def generate(values: Values) -> int:
    _check_combination(values)
    settings = from_values(GenerateSettings, values)
    if settings.input:
        from tercet_cli.client_commands.batch import run_batch  # Its progress bar is slow to import.

        return run_batch(settings.input, settings)

    prompt, options = values["prompt"], request_options(settings)
    messages = [*system_messages(settings), user_message(prompt, list(map(image_part, settings.image)))]
    with connect(settings) as client:
        # With a system prompt or an image and no template, the cell's refusal says what is missing.
        needs_chat = settings.system_prompt or settings.image
        as_chat = needs_chat or (not settings.raw and client.model_info().has_chat_template)
        if settings.json:
            print(
                json_line(client.chat(messages, **options) if as_chat else client.generate(prompt, **options))
            )
        elif as_chat:
            print_reply(client.stream_chat(messages, **options))
        else:
            print_reply(client.stream_generate(prompt, **options))
    return 0


def _check_combination(values: Values) -> None:
    from_file = "input" in values
    conflicts = {
        "give either PROMPT or --input FILE": from_file == ("prompt" in values),
        "PROMPT is empty": values.get("prompt") == "",
        "--output applies only to --input": "output" in values and not from_file,
        "--concurrency applies only to --input": "concurrency" in values and not from_file,
        "--raw does not apply to --input, where a line's prompt is always raw": values.get("raw")
        and from_file,
        "--system-prompt does not apply to --input or --raw": "system_prompt" in values
        and (from_file or values.get("raw")),
        "--image does not apply to --input or --raw": "image" in values and (from_file or values.get("raw")),
    }
    if problems := [problem for problem, present in conflicts.items() if present]:
        raise UsageError(*problems)
