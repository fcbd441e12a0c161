import anthropic
import httpx
import openai
import pytest

from tests.agent_apis.cell import CONTEXT, KEY, MODEL, OTHER_KEY, TEMPLATE
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell


@pytest.fixture(scope="package")
def shared_cell(tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with fake_cell(
        workers=[{"max_model_len": CONTEXT}],
        served_model_name=(MODEL,),
        reasoning_parser="qwen3",
        api_key=(KEY, OTHER_KEY),
        chat_template=str(template),
        chat_template_content_format="string",
        tool_call_parser="hermes",
    ) as cell:
        yield cell


@pytest.fixture
def cell(shared_cell):
    """A cell whose model says "Hello". A test that leaks memory fails here."""
    shared_cell.say("Hello")
    shared_cell.worker.step_seconds = 0
    yield shared_cell
    wait_until(lambda: not shared_cell.sample("tercet_client_memory_bytes"))


@pytest.fixture(scope="package")
def http(shared_cell):
    options = {"headers": {"x-api-key": KEY}, "timeout": 60, "trust_env": False, "verify": False}
    with httpx.Client(base_url=shared_cell.http_url, **options) as client:
        yield client


@pytest.fixture(scope="package")
def openai_client(shared_cell):
    with openai.OpenAI(base_url=f"{shared_cell.http_url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="package")
def anthropic_client(shared_cell):
    with anthropic.Anthropic(base_url=shared_cell.http_url, api_key=KEY, max_retries=0, timeout=60) as client:
        yield client
