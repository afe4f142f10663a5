"""One small corpus, and ways of saving it."""

import csv
import io
import zipfile

PAIRS = [
    ("I'm tired.", "Je suis fatigué."),
    ("Yes, I know.", "Oui, je sais."),
    ('She said "no".', "Elle a dit « non »."),
    ("Maybe; maybe not.", "Peut-être ; peut-être pas."),
    ("My heart", "Mon cœur"),
]
CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (a) & #2 (b)"


def lines(template="{0}\t{1}"):
    """{0} is the source, {1} the target and {2} a number."""
    return "".join(template.format(*pair, 70 + n) + "\n" for n, pair in enumerate(PAIRS))


def spreadsheet(rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def saved(folder, content, name="pairs.txt"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
