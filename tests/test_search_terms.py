import pytest

from agentpool.search_terms import question_terms, terms, words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('What\'s "e-mail" OR a.b_c*?', "what s e mail or a b c"),
        ("Straße, ÉCOLE, e\u0301cole, İzmir", "strasse ecole ecole izmir"),
        ("ΟΔΌΣ οδος КРАСНЫЙ", "οδοσ οδοσ красный"),
        ("\ufb01le \uff21\uff11 re\u00adturn", "file a1 return"),
        ("हिन्दी भाषा।", "हिन्दी भाषा"),
        ("iPhone退货。ガス", "iphone 退 货 ガ ス"),
        ("a\0b \ud800 🙂", "a b"),
    ],
)
def test_words_are_folded_and_hold_no_syntax(text, expected):
    assert words(text) == expected.split()


def test_terms_are_stems_and_pairs_of_characters():
    assert terms("Returning the returns") == ["return", "the", "return"]
    assert terms("Häuser Haus", "german") == ["haus", "haus"]
    assert terms("绿茶です") == ["绿茶", "茶で", "です", "绿", "茶"]


def test_a_question_loses_its_stop_words_unless_it_has_no_others():
    assert question_terms("How do I return it?") == ["return"]
    assert question_terms("The Who") == ["the", "who"]
