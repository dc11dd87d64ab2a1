from tests.support import shop
from tests.support.upstream import Call, Say, script
from tests.test_docs import ROOT, blocks


def test_the_manuals_example_runs(daemon, capsys):
    [example] = blocks(ROOT / "docs/clients/openai.md", "python")
    prompt = script(Call("refund", order_id=7), Say("{result}"))
    names = {}
    exec(example.replace("http://127.0.0.1:8000", daemon.url).replace("Refund order 7.", prompt), names)
    names["client"].close()
    assert capsys.readouterr().out == "refunded order 7\n"
    assert "refund 7" in shop.ledger(daemon.folder)
