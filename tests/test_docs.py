"""The manual's Python runs, and its links lead somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests import processes
from tools.drills import places

ROOT = Path(__file__).parent.parent
PAGES = sorted(page for pages in ("*.md", "docs/*.md", "spec/**/*.md") for page in ROOT.glob(pages))
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def code(text):
    return "\n".join(block for skipped, block in BLOCK.findall(text) if not skipped)


def name(page):
    return str(page.relative_to(ROOT))


def run_script(script):
    os.chdir(script.parent)
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    runpy.run_path(str(script), run_name="__main__")


def run_on_s3(script):
    import boto3

    with places.s3():
        boto3.client("s3").create_bucket(Bucket="my-bucket")
        run_script(script)


def run_on_a_small_model(script):
    """Transformers takes a folder of the model's name in place of the download."""
    from pydoc_data.topics import topics

    import transformers

    folder, tokenizer = script.parent / "distilbert/distilgpt2", transformers.GPT2Tokenizer()
    tokenizer.train_new_from_iterator([topics["specialnames"]], 512).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=512, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    run_script(script)


def run(text, directory, how=run_script):
    (script := directory / "page.py").write_text(text)
    process = processes.start(how, script)
    process.join()
    return process.exitcode


@pytest.mark.parametrize("page", [page for page in PAGES if code(page.read_text())], ids=name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    small = dict.fromkeys(("fine-tuning", "models"), run_on_a_small_model)
    how = {"object-storage": run_on_s3, **small}.get(page.stem)
    assert run(code(page.read_text()), tmp_path, how or run_script) == 0


@pytest.mark.models
def test_the_fine_tuning_page_runs_on_the_real_model(tmp_path):
    assert run(code((ROOT / "docs/fine-tuning.md").read_text()), tmp_path) == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
