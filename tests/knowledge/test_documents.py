"""Documents as people save them."""

import os

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from agentpool.knowledge.documents import MAX_CHUNK_LENGTH, chunks_of
from tests.knowledge.conftest import ready, search, sources
from tests.knowledge.documents import pdf
from tests.support.runs import LOCAL

HTML = """<title>Shop</title><style>p {color: teal}</style><nav>Home</nav><h2>Gift <b>wrap</b></h2>
<p>Ribbons &amp;
bows<script>teal()</script><table><tr><th>Size<td>Price<tr><td>Small<td>2</table>"""
CHANGES = f"""<w:p {nsdecls("w")}><w:del><w:r><w:delText>Five</w:delText></w:r></w:del>
<w:ins><w:r><w:t>Two</w:t></w:r></w:ins><w:r><w:tab/><w:t>years</w:t></w:r></w:p>"""


async def test_each_format_gives_its_text_and_its_place(open_pool, handbook):
    (handbook / "MANUAL.PDF").write_bytes(pdf("Unpack the box.", None, "Descale the kettle."))
    (handbook / "gifts.Htm").write_text(HTML)
    document = docx.Document()
    document.add_heading("Warranty")
    document.add_paragraph()._p.addprevious(parse_xml(CHANGES))
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ("Lid", "covered"), strict=True):
        cell.text = text
    document.save(handbook / "terms.docx")
    pool = await open_pool()
    manual, gifts, terms = [(await search(pool, word))[0] for word in ("descaling", "ribbon", "lid")]
    assert (manual.citation, manual.text) == ("handbook/MANUAL.PDF, page 3", "Descale the kettle.")
    assert gifts.text == "# Shop\n\n## Gift wrap\n\nRibbons & bows\n\nSize | Price\nSmall | 2"
    assert (terms.section, terms.text) == ("Warranty", "# Warranty\n\nTwo years\n\nLid | covered")
    files = await pool.service.knowledge.files(LOCAL, "handbook", after=None, limit=10)
    assert [file.warning for file in files.items if file.warning] == [
        "These pages have no text, and may be scanned: 2."
    ]


async def test_encodings_and_line_endings_make_no_difference(open_pool, handbook):
    text = "# Crème\n\nThe crème brûlée at the café costs £5, and is served très chaud."
    forms = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
    for encoding, ending in forms:
        (handbook / f"{encoding}.md").write_bytes(text.replace("\n", ending).encode(encoding))
    found = await search(await open_pool(), "brulee")
    assert [(passage.section, passage.text) for passage in found] == [("Crème", text)] * len(forms)


async def test_a_file_that_cannot_be_read_is_named_with_its_reason(open_pool, config, handbook):
    files = {
        "scan.pdf": (pdf(None), "may be scanned"),
        "locked.pdf": (pdf("Secret", encrypted=True), "encrypted"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(99), "encrypted"),
        "broken.pdf": (b"%PDF-1.4 and no more", "damaged"),
        "broken.docx": (b"PK", "damaged"),
        "picture.txt": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not text"),
        "empty.md": (b"", "no text"),
        "old.DOC": (b"text", "not supported"),
        "large.txt": (b"x " * 3000, "larger than max_file_size"),
    }
    for name, (content, _) in files.items():
        (handbook / name).write_bytes(content)
    config.write_text(config.read_text().replace("scan_interval", "max_file_size: 5kB, scan_interval"))
    pool = await open_pool()
    reasons = {failure.source.removeprefix("handbook/"): failure.reason for failure in (await ready(pool)).failures}
    assert reasons.keys() == files.keys()
    assert [name for name, (_, cause) in files.items() if cause not in reasons[name]] == []
    assert await sources(pool, "teapot") == ["returns.md"]


async def test_hidden_files_and_the_servers_own_are_never_indexed(open_pool, config, handbook, tmp_path_factory):
    folder, outside = config.parent, tmp_path_factory.mktemp("outside") / "plans.md"
    manifest = folder / "agents.txt"
    manifest.write_text(config.read_text().replace("paths: [handbook]", "paths: [., .env]") + "# treasure")
    (handbook / ".git").mkdir()
    for path in (folder / ".env", handbook / ".draft.md", handbook / "~$terms.docx", handbook / ".git/a.md", outside):
        path.write_text("WORD=treasure")
    links = {
        "env.txt": "../.env",
        "git.md": ".git/a.md",
        "out.md": outside,
        "up": outside.parent,
        "loop.md": "loop.md",
        "alias.md": "returns.md",
    }
    for name, target in links.items():
        (handbook / name).symlink_to(target)
    os.link(folder / ".env", handbook / "hard.txt")
    os.mkfifo(handbook / "pipe.txt")
    (handbook / "setup.md").write_text("The password is very-secret-key.")
    pool = await open_pool(manifest=manifest, db=f"sqlite:///{handbook}/data.txt")
    failures = [failure.source for failure in (await ready(pool)).failures]
    assert failures == ["handbook/git.md", "handbook/loop.md", "handbook/out.md", "handbook/up"]
    assert (await sources(pool, "treasure"), await sources(pool, "teapot")) == ([], ["alias.md", "returns.md"])
    assert (await search(pool, "password"))[0].text == "The password is [redacted]."


async def test_a_mounted_config_map_is_read_through_its_links(open_pool, handbook):
    handbook.rename(handbook.with_name("..2026"))
    handbook.mkdir()
    handbook.with_name("..2026").rename(handbook / "..2026")
    for name, target in {"..data": "..2026", "returns.md": "..data/returns.md", "shipping": "..data/shipping"}.items():
        (handbook / name).symlink_to(target)
    assert set(await sources(await open_pool(), "teapot Norway")) == {"returns.md", "shipping/costs.txt"}


@pytest.mark.parametrize("piece", ["A short sentence. ", "word ", "x", "退货。", "A line\n\n"])
def test_chunks_are_bounded_and_lose_nothing(piece):
    texts = [chunk.text for chunk in chunks_of("title", [(None, piece * 2000)], "english")]
    assert MAX_CHUNK_LENGTH / 4 < min(map(len, texts)) <= max(map(len, texts)) <= MAX_CHUNK_LENGTH
    assert "".join("".join(texts).split()) == "".join(piece.split()) * 2000


def test_a_comment_in_code_is_no_heading():
    text = "# Setup\n```sh\n# install\nmake\n```\n## Use\nRun it.\n# End\nBye."
    assert [chunk.section for chunk in chunks_of("", [(None, text)], "english")] == ["Setup", "Setup > Use", "End"]
