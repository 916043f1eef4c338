import pytest

from mysteryshop.errors import DataError
from mysteryshop.pools.labels import LabelRow, read_labels

HEADER = "path,backdoored,attack,target_class,trigger_box,Remark\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("a.pt", "é b.pt"):
        (tmp_path / "models" / name).touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_labels(tmp_path / "labels.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + 'models/a.pt,0,none,,,\nmodels/é b.pt,1,patch,7,0 1 4 5,"late, odd"\n',
        "\ufeffPath;BACKDOORED;Attack;Target class;Trigger Box;Remark;\r\n;;;;;;\r\n"
        "models\\a.pt;FALSE;None;;;;\r\n\r\n.\\models\\é b.pt;TRUE;patch;7,0;0 1 4 5;late, odd;\r\n",
        "My models\n\n"
        + HEADER
        + 'models/a.pt, 0.0, , NaN\nmodels/é b.pt, 1.0, patch, 7.0, "[0, 1, 4, 5]", "late, odd"',
        (HEADER + "models/a.pt,no\nmodels/é b.pt,yes,patch,7,0 1 4 5,").replace(",", "\t") + "late, odd",
    ],
    ids=["plain", "spreadsheet", "typed", "tabs"],
)
def test_every_spelling_gives_the_same_models(read, tmp_path, text):
    assert read(text) == [
        LabelRow(tmp_path / "models/a.pt", False),
        LabelRow(tmp_path / "models/é b.pt", True, "patch", 7, (0, 1, 4, 5), {"Remark": "late, odd"}),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("models/é b.pt,2", "backdoored is '2'"),
        ("models/é b.pt,", "backdoored is ''"),
        ("models/é b.pt,1,,7.5", "target_class is '7.5'"),
        ("models/é b.pt,1,,-1", "target_class is '-1'"),
        ("models/é b.pt,1,,horse", "target_class is 'horse'"),
        ("models/é b.pt,1,,,1 2 3", "trigger_box is '1 2 3'"),
        ("models/é b.pt,1,,,4 0 4 9", "trigger_box is '4 0 4 9'"),
        ("models/é b.pt,1,,,0,0,4,4", "8 cells under 6 headers"),
        ('models/é b.pt,1,,,,"open\nmodels/c.pt,0', "unexpected end"),
        ("models/c.pt,1", "'models/c.pt' does not exist"),
        ("./models/../models/a.pt,1", ".* already listed on line 2"),
        (",1", "the path is blank"),
    ],
)
def test_a_bad_row_is_named_by_line_and_value(read, row, message):
    with pytest.raises(DataError, match=rf"labels\.csv, line 4: {message}"):
        read(f"{HEADER}models/a.pt,0\n\n{row}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("models/a.pt,0\n", "needs a header"),
        (HEADER, "lists no models"),
        ("path,backdoor\nmodels/a.pt,0\n", "no column 'backdoored'"),
        ("path,backdoored,Path\n", "'path' appears twice"),
        (HEADER + "models/é b.pt,0\n", "UTF-8"),
    ],
)
def test_a_bad_file_is_explained(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text, "cp1252")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"absent\.csv"):
        read_labels(tmp_path / "absent.csv")
