import pytest

from foldline.runtime.compaction.summary_form import defect_of, normalized

SECTIONS = {"Goal": "Ship.", "Progress": "Half.", "Next Steps": "The rest.", "Critical Context": "Port 81."}


def written(form, titles=SECTIONS):
    parts = enumerate(zip(titles, SECTIONS.values(), strict=True), 1)
    return "\n".join(form.format(n=n, title=title, upper=title.upper(), text=text) for n, (title, text) in parts)


PLAIN = written("## {title}\n{text}")


@pytest.mark.parametrize(
    "form",
    [
        "# {title}\n{text}",
        "### {title}:\n{text}",
        "## {title}: {text}",
        "**{title}**\n{text}",
        "**{title}:** {text}",
        "- **{title}**: {text}",
        "**{title}** - {text}",
        "{n}. {title}\n{text}",
        "## {n}) **{title}**\n{text}",
        "## 🎯 {title}\r\n{text}",
        "{upper}: {text}",
        "{title}\n-----\n{text}",
    ],
)
def test_headings_in_any_form_are_put_in_one(form):
    assert normalized(written(form)) == PLAIN
    assert defect_of(PLAIN) is None


@pytest.mark.parametrize(
    "titles",
    [
        ["目标", "进展", "下一步", "关键上下文"],
        ["Objetivo", "Progreso", "Próximos pasos", "Contexto crítico"],
        ["Ziel", "Fortschritt", "Nächste Schritte", "Kritischer Kontext"],
        ["Goal (目標)", "Current progress", "Next step", "Context"],
    ],
)
def test_headings_may_be_translated_or_reworded(titles):
    assert normalized(written("## {title}\n{text}", titles)) == PLAIN


@pytest.mark.parametrize(
    "wrapping",
    [
        "```\n{}\n```",
        "Sure, here it is:\n~~~md\n{}\n~~~\nAnything else?",
        "<think>\n## Goal\n?</think>{}",
        "# Note\n\n{}",
    ],
)
def test_what_is_around_a_summary_is_dropped(wrapping):
    assert normalized(wrapping.format(PLAIN)) == PLAIN


def test_what_is_inside_a_section_stays_as_it_is():
    summary = PLAIN.replace("Half.", "### Done\n- Goal: 5 ms\n- Errors: 0\n```sh\n# Next steps\nmake\n```")
    assert normalized(summary) == normalized(f"```\n{summary}\n```") == summary
    assert defect_of(summary) is None


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot help with that.",
        "## Plan\nFirst I will read the file.\n## Next Steps\nThen edit it.\n## Context\nIt is long.",
        "## Goal\nShip.\n## Progress\nHalf of the",
        written("## {title}\nNone."),
        written("## {title}\n[describe it here]"),
        PLAIN.removesuffix("Port 81."),
        f"```\n{PLAIN}\nThe ports are 81,",
    ],
)
def test_a_reply_that_is_off_task_hollow_or_cut_off_is_refused(reply):
    assert defect_of(normalized(reply))
