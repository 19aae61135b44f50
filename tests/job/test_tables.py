"""`gemini-bridge run` on CSV, TSV and XLSX files."""

import csv
import datetime
import json
import zipfile

import openpyxl
import pytest

from tests.support.gemini import build_error, build_response, list_turns
from tests.support.jobs import run_sheet_with_two_kills
from tests.support.quota import QuotaGemini
from tests.support.upstream import FakeResponse

TEMPLATE = ("--prompt", "{name}: {text}")
TABLE = 'id,name,text\n1,Zoë,"Late, but ""fine"""\n2,Bo,Cold\n'
PROMPTS = ["Bo: Cold", 'Zoë: Late, but "fine"']
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "score": {"type": "number"}, "tags": {}},
    "required": ["score"],
}


def run_csv(job, content, *options, output="out.csv", name="in.csv"):
    job.use_files(name, output)
    job.input.write_bytes(content if isinstance(content, bytes) else content.encode())
    return job.run(*options)


def write_workbook(job, output="out.xlsx", **sheets):
    """Return a workbook with the rows of `sheets`, which is saved as the job's input."""
    job.use_files("in.xlsx", output)
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        worksheet = workbook.create_sheet(name)
        for row in rows:
            worksheet.append(row)
    workbook.save(job.input)
    return workbook


def read_csv(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def list_prompts(gemini):
    return sorted(list_turns(request.json)[0][1][0]["text"] for request in gemini.received)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        'id;name;text\n1;Zoë;"Late, but ""fine"""\n2;Bo;Cold',
        'id\tname\ttext\n1\tZoë\tLate, but "fine"\n2\tBo\tCold\n',
        'id, name, text\n1, Zoë, "Late, but ""fine"""\n2, Bo, Cold\n',
        TABLE.replace("name,text", "Name\u00a0,TEXT "),
        "sep=,\n" + TABLE,
        "Reviews,,\n,,\n" + TABLE + ",,\n   \n",
        TABLE.replace("id", "").replace("\n", ",\n"),
    ],
    ids="plain excel cr semicolons tabs padded names sep title unnamed".split(),  # noqa: SIM905
)
def test_each_csv_layout_gives_the_same_prompts(job, gemini, content):
    assert run_csv(job, content, *TEMPLATE).exit_code == 0
    assert list_prompts(gemini) == PROMPTS


def test_output_has_every_row_in_order_with_its_answer_or_error(job, gemini):
    blocked = FakeResponse({"promptFeedback": {"blockReason": "SAFETY"}})
    truncated = FakeResponse(build_response("Half", "MAX_TOKENS"))
    retried = [build_error(500)] * 5
    default = gemini.build_default_response
    gemini.script.extend([default, build_error(400, "Bad."), blocked, truncated, default, *retried])
    content = 'id;answer;text\n007;+1;"Two\nlines"\n2;;b\n3;;c\n4;;d\n5;x;\n6;;#N/A\n7;;=g\n8;;h\n'
    done = run_csv(job, content, "--prompt", "{text}", "--concurrency", "1")
    assert done.exit_code == 1 and "3 of 6 answered" in done.stderr and "2 skipped" in done.stderr
    header, *rows = read_csv(job.output, ";")
    assert header == ["id", "answer", "text", "answer_2", "error"]
    assert [row[:3] for row in rows] == read_csv(job.input, ";")[1:]
    assert [row[3] for row in rows] == ["Re: Two\nlines", "", "", "Half", "", "", "Re: =g", "Re: h"]
    causes = ["", "Bad.", "SAFETY", "MAX_TOKENS", "no value in text", "#N/A", "", ""]
    for row, cause in zip(rows, causes, strict=True):
        assert cause in row[4] and bool(cause) == bool(row[4])


def test_empty_value_in_a_prompt_is_reported(job):
    done = run_csv(job, TABLE + "3,,Fine\n", *TEMPLATE, "--dry-run")
    assert "'name' is empty in 1 of 3 prompts" in done.stderr


def test_template_keeps_json_and_never_expands_a_value(job, gemini):
    template = '{text} as {"a": {"b": 1}}, {} or {{text}}'
    run_csv(job, "text\n{text}, twice\n", "--prompt", template)
    assert list_prompts(gemini) == ['{text}, twice as {"a": {"b": 1}}, {} or {text}']


def test_title_that_equals_a_column_name_is_not_the_header(job, gemini):
    done = run_csv(job, "Text,,\nid,name,text\n1,Bo,text\n", "--prompt", "{text}")
    assert "header is row 2" in done.stderr
    assert read_csv(job.output)[1:] == [["1", "Bo", "text", "Re: text", ""]]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (TABLE, ("--prompt", "{txet}"), "no column 'txet'. Its columns are 'id', 'name', 'text'"),
        (TABLE, (), "no column 'prompt'"),
        (TABLE, ("--prompt", "{{text}}"), "names no column"),
        (TABLE.replace("id", "text"), TEMPLATE, "2 columns are named 'text'"),
        (TABLE.encode("cp1252"), TEMPLATE, "pass --encoding"),
        (TABLE.encode("utf-16"), TEMPLATE, "pass --encoding"),
        (TABLE.encode() + b"3,Al,a\n" * 5000 + b"4,\xe9,b", TEMPLATE, "not valid utf-8"),
        (TABLE, (*TEMPLATE, "--encoding", "ansi!"), "is unknown"),
        (TABLE + "3,Al,Late, again\n", TEMPLATE, "Row 4: It has 4 cells"),
        (TABLE + "3,Al,Two\nlines\n", TEMPLATE, "Row 5: It has 1 cells"),
        (TABLE + '3,Al,"Open\n4,Jo,Next\n', TEMPLATE, "row 4 has unbalanced double quotes"),
        ("", TEMPLATE, "is empty"),
        ("name,text\n", TEMPLATE, "no prompts"),
        (TABLE, (*TEMPLATE, "--schema", '{"topic": "string"}'), "must be a JSON Schema"),
        (TABLE, (*TEMPLATE, "--schema", '{"properties": ["a"]}'), "$.properties"),
        (TABLE, (*TEMPLATE, "--schema", "missing.json"), "No such file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_input_is_reported_before_anything_is_sent(job, gemini, content, options, cause):
    done = run_csv(job, content, *options)
    assert done.exit_code == 1 and cause in done.stderr
    assert not gemini.received and list(job.input.parent.iterdir()) == [job.input]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encoding_is_read_and_the_output_has_a_bom_for_excel(job, gemini, encoding):
    run_csv(job, TABLE.encode(encoding), *TEMPLATE, "--encoding", encoding, output="out.tsv")
    assert list_prompts(gemini) == PROMPTS
    assert job.output.read_bytes().startswith(b"\xef\xbb\xbfid\tname\t")


def test_schema_fields_become_columns_and_the_options_reach_the_request(job, gemini):
    answers = iter(['{"text": "=A1", "score": -0.5, "tags": ["é"]}', '{"text": "No score"}'])
    gemini.model = lambda request: next(answers)
    (schema := job.input.with_name("schema.json")).write_text(json.dumps(SCHEMA))
    options = ("--system", "Be brief.", "--schema", str(schema), "--service-tier", "flex")
    assert run_csv(job, TABLE, *TEMPLATE, *options, "--concurrency", "1").exit_code == 1
    header, first, second = (row[3:] for row in read_csv(job.output))
    assert (header, first) == (["text_2", "score", "tags", "error"], ["'=A1", "-0.5", '["é"]', ""])
    assert second[3] == 'The answer does not match --schema: {"text": "No score"}'
    request = gemini.received[0].json
    assert request["systemInstruction"] == {"parts": [{"text": "Be brief."}]}
    assert request["generationConfig"]["responseJsonSchema"] == SCHEMA
    assert request["serviceTier"] == "flex"


def test_answers_that_look_like_formulas_stay_text(job, gemini):
    answers = ["=1+1", "+SUM(A1)", "-2+3", "@A1", "\t=1", "#N/A"]
    gemini.model = lambda request: answers[int(list_turns(request.json)[0][1][0]["text"])]
    content = "prompt\n" + "\n".join(map(str, range(len(answers))))
    run_csv(job, content)
    assert [row[1] for row in read_csv(job.output)[1:6]] == [f"'{each}" for each in answers[:5]]
    run_csv(job, content, output="out.xlsx")
    cells = openpyxl.load_workbook(job.output).active["B"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(each, "s") for each in answers]


def test_resumed_job_sends_only_new_rows_and_refreshes_the_other_columns(job, gemini):
    run_csv(job, "id,prompt\n1,a\n2,b\n")
    edited = "id,prompt\n9,new\n20,b\n10,a\n"
    assert "1 of 3 prompts" in run_csv(job, edited, "--dry-run").stderr
    assert job.run("--service-tier", "flex").exit_code == 0 and len(gemini.received) == 3
    assert [row[::2] for row in read_csv(job.output)[1:]] == [
        *(["9", "Re: new"], ["20", "Re: b"], ["10", "Re: a"])
    ]
    assert "--drop-stale" in job.run("--system", "Be brief.").stderr


def test_stopped_job_writes_the_rows_that_it_has(job, gemini):
    gemini.script.extend([gemini.build_default_response, build_error(404, "No such model.")])
    assert run_csv(job, "prompt\na\nb\n", "--concurrency", "1").exit_code == 1
    first, second = read_csv(job.output)[1:]
    assert first == ["a", "Re: a", ""] and "Not sent yet" in second[2]


@pytest.mark.parametrize(("output", "cause"), [("in.csv", "is unchanged"), ("out.xls", "must end")])
def test_unusable_output_is_rejected(job, gemini, output, cause):
    assert cause in run_csv(job, TABLE, *TEMPLATE, output=output).stderr
    assert job.input.read_text() == TABLE and not gemini.received


def test_dry_run_prints_the_first_prompt_and_the_cost_with_no_key(job, gemini):
    def get_cost(*options):
        done = job.run(*TEMPLATE, "--dry-run", *options, key=None)
        assert done.exit_code == 0 and 'First prompt:\nZoë: Late, but "fine"\n' in done.stdout
        return float(done.stdout.partition("Estimated cost: $")[2].split()[0])

    run_csv(job, TABLE + "3,Al,Fine\n" * 998, *TEMPLATE, "--dry-run")
    assert get_cost("--service-tier", "flex") == pytest.approx(get_cost() / 2, abs=0.02)
    assert 0.1 < get_cost() < 10
    assert "no list price" in job.run(*TEMPLATE, "--dry-run", model="team-alias").stdout
    assert not gemini.received and list(job.input.parent.iterdir()) == [job.input]


def test_workbook_values_reach_the_prompt_as_text_and_keep_their_types(job, gemini):
    cases = [
        (501, "00000", "00501"),
        (0.155, "0.0%", "15.5%"),
        (1234.5, '"$"#,##0.00', "1234.5 $"),
        (20, "#,##0.00\\ [$€-407]", "20 €"),
        (7, '0"%"', "7"),
        (0.1 + 0.2, "General", "0.3"),
        (datetime.datetime(2026, 3, 4), "dd/mm/yyyy", "2026-03-04"),
        (datetime.datetime(2026, 3, 4, 9, 30), "yyyy-mm-dd hh:mm", "2026-03-04 09:30:00"),
        (False, "General", "false"),
        ("a_x000D_\nb", "General", "a\r\nb"),
    ]
    workbook = write_workbook(job, Data=[["prompt"], *([case[0]] for case in cases)])
    for cell, case in zip(workbook.active["A"][1:], cases, strict=True):
        cell.number_format = case[1]
    workbook.active["C2"] = "A note with no header"
    workbook.save(job.input)
    assert job.run().exit_code == 0
    assert list_prompts(gemini) == sorted(case[2] for case in cases)
    before, after = (openpyxl.load_workbook(path).active for path in (job.input, job.output))
    for column in "AC":
        expected, actual = (
            [(cell.value, cell.number_format) for cell in each[column]] for each in (before, after)
        )
        assert actual == expected


def test_sheet_is_selected_by_its_columns_or_by_name(job, gemini):
    rows = [[], [None, "name", "text"], [None, "Bo", "Cold"]]
    write_workbook(job, "out.jsonl", Notes=[["Read me"]], May=rows)
    assert "only the sheet 'May'" in job.run(*TEMPLATE).stderr
    assert json.loads(job.output.read_text()) == {
        **{"": None, "name": "Bo", "text": "Cold", "answer": "Re: Bo: Cold", "error": None}
    }
    write_workbook(job, May=rows, June=[["name", "text"], ["Al", "Hot"]])
    assert "--sheet" in job.run(*TEMPLATE).stderr
    assert "['May', 'June']" in job.run(*TEMPLATE, "--sheet", "July").stderr
    assert job.run(*TEMPLATE, "--sheet", "June").exit_code == 0
    assert list_prompts(gemini) == ["Al: Hot", "Bo: Cold"]


def test_formula_needs_a_stored_result_and_a_wrong_dimension_loses_no_row(job, gemini):
    write_workbook(job, Data=[["prompt"], ["a"], ["=1+1"]])
    assert "cell A3 has no stored result" in job.run().stderr
    with zipfile.ZipFile(job.input) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(job.input, "w") as archive:
        for name, content in entries.items():
            content = content.replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>")
            archive.writestr(name, content.replace(b'ref="A1:A3"', b'ref="A1"'))
    assert job.run().exit_code == 0 and list_prompts(gemini) == ["2", "a"]
    job.input.write_bytes(job.input.read_bytes()[:-50])
    assert "not a readable XLSX" in job.run().stderr


def test_answer_that_a_worksheet_cannot_hold_is_escaped_or_reported(job, gemini):
    answers = iter(["\x1b[0m _x0041_", "x" * 40_000])
    gemini.model = lambda request: next(answers)
    assert run_csv(job, "prompt\na\nb\n", "--concurrency", "1", output="out.xlsx").exit_code == 1
    first, second = list(openpyxl.load_workbook(job.output).active.values)[1:]
    assert openpyxl.utils.escape.unescape(first[1]) == "\x1b[0m _x0041_"
    assert len(second[1]) == 32_767 and "truncated" in second[2]


@pytest.mark.system
def test_sheet_survives_two_kills(tmp_path):
    with QuotaGemini(latency=0.1) as google:
        run_sheet_with_two_kills(tmp_path, google, 400)
        assert 400 <= len(google.received) <= 400 + 2 * 64
