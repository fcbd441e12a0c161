"""Each name of --tool-call-parser means the format that vLLM's parser of that name reads."""

import json

import pytest

from tercet_common.text.parser_names import REASONING_PARSERS
from tercet_runtime.vllm_bridge import plugin
from tercet_scheduler.chat_formats.call_formats import CALL_FORMATS
from tercet_scheduler.chat_formats.call_writer import write_calls
from tests.chat_formats.checkpoints import tokens_of
from tests.support.tiny_tokenizers import write_folder

# vLLM lacks the first three. It reads harmony and Command with their makers' libraries.
NOT_COMPARED = {"smollm2", "functionary", "cohere_command_r", "openai", "cohere_command3"}
ARGUMENTS = {"city": 'Troms"ø', "code": "007", "days": 2, "place": {"near": True}}
TYPES = {"city": "string", "code": "string", "days": "integer", "place": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
PARAMETERS["properties"]["place"]["properties"] = {"near": {"type": "boolean"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "call_format",
    [each for each in CALL_FORMATS if each.names[0] not in NOT_COMPARED],
    ids=lambda each: each.names[0],
)
def test_vllms_parser_reads_what_a_format_declares(tmp_path, call_format):
    from transformers import AutoTokenizer

    plugin.activate()
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    write_folder(tmp_path, tags="added", markers=tokens_of(call_format))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    request = ChatCompletionRequest(messages=[], tools=tools)
    text = write_calls(call_format, [("weather", ARGUMENTS)])
    for name in call_format.names:
        parser = ToolParserManager.get_tool_parser(name)(
            AutoTokenizer.from_pretrained(tmp_path), request.tools
        )
        calls = [each.function for each in parser.extract_tool_calls(text, request).tool_calls]
        assert [(each.name, json.loads(each.arguments)) for each in calls] == [("weather", ARGUMENTS)], name


@pytest.mark.slow
def test_the_names_of_reasoning_formats_are_vllms():
    plugin.activate()
    from vllm.reasoning import ReasoningParserManager

    assert set(REASONING_PARSERS) - set(ReasoningParserManager.list_registered()) == {"apertus", "apriel"}
