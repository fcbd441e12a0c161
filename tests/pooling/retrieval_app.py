"""Runs among the pinned clients: `retrieval_app.py EXAMPLE CHAT_MODEL`. It prints what it found as JSON.

EXAMPLE is a file with the LangChain example of docs/embeddings.md. A cell that generates is at port 8002.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import cohere
import litellm
import openai
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

RERANKER_URL = "http://127.0.0.1:8001"


def answer(model, context, question):
    chat = ChatOpenAI(
        model=model, base_url="http://127.0.0.1:8002/v1", api_key="unused", temperature=0, max_tokens=24
    )
    prompt = ChatPromptTemplate([("user", "{context}\n\nAnswer from the text above. {question}")])
    return (prompt | chat | StrOutputParser()).invoke({"context": context, "question": question})


def refusal_at_the_defaults(model, text):
    # LiteLLM ships tiktoken's vocabulary, which would otherwise be downloaded.
    os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(litellm.__file__).parent / "litellm_core_utils/tokenizers")
    try:
        OpenAIEmbeddings(model=model, base_url="http://127.0.0.1:8000/v1", api_key="unused").embed_query(text)
    except openai.BadRequestError as error:
        return error.message
    return ""


def best_by_client(model, query, documents):
    request = {"query": query, "documents": documents, "top_n": 1}
    first = cohere.Client("unused", base_url=RERANKER_URL).rerank(
        model=model, return_documents=True, **request
    )
    second = cohere.ClientV2("unused", base_url=RERANKER_URL).rerank(model=model, **request)
    jina = litellm.rerank(model=f"jina_ai/{model}", api_base=RERANKER_URL, api_key="unused", **request)
    return [
        first.results[0].document.text,
        documents[second.results[0].index],
        documents[jina.results[0]["index"]],
    ]


if __name__ == "__main__":
    example, chat_model = sys.argv[1:]
    names = runpy.run_path(example)
    best, question, model = names["best"].page_content, names["question"], names["embeddings"].model
    report = {
        "found": [each.page_content for each in names["found"]],
        "best": best,
        "answer": answer(chat_model, best, question),
        # The first has only ids that this model has too.
        "refusals": [refusal_at_the_defaults(model, text) for text in ("Hello world", "A prism refracts")],
        "best_by_client": best_by_client(names["reranker"].model, question, names["facts"][::-1]),
    }
    print(json.dumps(report))
