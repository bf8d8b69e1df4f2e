use kindred_catalog::codec::{ColumnWriter, Zone};
use kindred_catalog::{Column, ColumnId, Result, SqlError, SqlType, Table};
use kindred_engine::copy::{CopyFrom, RECORD_BYTES_MAX};
use kindred_planner::sql;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// A row's line, and its values as text.
type Row = (u64, Vec<Option<String>>);

/// `t (id integer, name text, note text)`.
fn table() -> Table {
    let columns = [("id", SqlType::Integer), ("name", SqlType::Text), ("note", SqlType::Text)];
    let column = |((name, sql_type), id)| Column::new(ColumnId(id), name, sql_type);
    Table {
        name: "t".to_owned(),
        columns: columns.into_iter().zip(0..).map(column).collect(),
        ..Table::default()
    }
}

/// Runs `COPY t <rest>` on a stream cut into `pieces`.
fn load<'a>(rest: &str, pieces: impl IntoIterator<Item = &'a [u8]>, block_bytes: usize) -> Result<Vec<Row>> {
    let copy = sql::parse_each(&format!("COPY t {rest}"), CopyFrom::parse)?.remove(0).unwrap();
    let (splitter, parser) = copy.open(&table(), Zone::UTC, 0)?;
    let (mut splitter, mut blocks, mut rows) =
        (splitter.with_block_bytes(block_bytes), Vec::new(), Vec::new());
    for piece in pieces {
        blocks.extend(splitter.push(piece)?);
    }
    for block in blocks.into_iter().chain(splitter.finish()?) {
        let parsed = parser.parse(&block)?;
        let writers = parsed.batch.columns().iter().map(|column| ColumnWriter::new(column, Zone::UTC));
        let writers = writers.collect::<Result<Vec<_>>>()?;
        assert_eq!(parsed.lines.len(), parsed.batch.num_rows());
        for (row, &line) in parsed.lines.iter().enumerate() {
            let text = |writer: &ColumnWriter| {
                let mut out = Vec::new();
                writer.write_text(row, &mut out);
                (!writer.is_null(row)).then(|| String::from_utf8(out).unwrap())
            };
            rows.push((line, writers.iter().map(text).collect()));
        }
    }
    Ok(rows)
}

/// Loads the data whole and a byte at a time into tiny blocks, which must agree.
fn load_both_ways(rest: &str, data: &[u8]) -> Result<Vec<Row>> {
    let whole = load(rest, [data], 1 << 20);
    assert_eq!(whole, load(rest, data.chunks(1), 4));
    whole
}

#[track_caller]
fn check(rest: &str, data: &str, expected: &[&str]) {
    let show = |(line, values): Row| {
        format!(
            "{line}: {}",
            values.iter().map(|value| value.as_deref().unwrap_or("~")).collect::<Vec<_>>().join("|")
        )
    };
    assert_eq!(
        load_both_ways(rest, data.as_bytes()).unwrap().into_iter().map(show).collect::<Vec<_>>(),
        expected
    );
}

#[track_caller]
fn refusal(rest: &str, data: impl AsRef<[u8]>) -> SqlError {
    load_both_ways(rest, data.as_ref()).unwrap_err()
}

const TEXT: &str = "FROM STDIN";
const CSV: &str = "FROM STDIN CSV";

#[test]
fn the_text_format_has_escapes_and_nulls() {
    check(TEXT, "1\ta\\tb\\\\\t\\N\n2\t\t\\\\N\n", &["1: 1|a\tb\\|~", "2: 2||\\N"]);
    check(
        TEXT,
        "1\t\\101\\x42\\303\\251\\xg\\é\ta\\\nb\\\tc\n2\t\"\t,",
        &["2: 1|ABéxgé|a\nb\tc", "3: 2|\"|,"],
    );
    check("FROM STDIN WITH DELIMITER AS '|' NULL AS ''", "1||a\\|b\n", &["1: 1|~|a|b"]);
    check(TEXT, "1\ta\tb\n\\.\nignored\n", &["1: 1|a|b"]);
    check(TEXT, "", &[]);
}

#[test]
fn csv_has_quotes_and_tells_null_from_empty() {
    check(CSV, "1,,\"\"\n\"2\",\"a,\"\"b\"\"\", x\"y,\"z\n", &["1: 1|~|", "2: 2|a,\"b\"| xy,z"]);
    check(CSV, "1,\"a\r\n\\.\nb\",\\N\n2,b,c", &["3: 1|a\r\n\\.\nb|\\N", "4: 2|b|c"]);
    check(
        "FROM STDIN (FORMAT 'csv', QUOTE '''', ESCAPE '\\', DELIMITER E'\\t')",
        "1\t'a\\'\n\\\\\\b'\tc\\\n",
        &["2: 1|a'\n\\\\b|c\\"],
    );
    check("FROM STDIN (FORMAT csv, NULL 'NA')", "NA,\"NA\",\n", &["1: ~|NA|"]);
    check("FROM STDIN (FORMAT csv, FORCE_NULL *, FORCE_NOT_NULL (note))", "\"\",\"\",\n", &["1: ~|~|"]);
    check("FROM STDIN CSV FORCE NOT NULL name, note", "1,,\n", &["1: 1||"]);
}

#[test]
fn a_column_list_reorders_and_leaves_the_rest_null() {
    check(
        "(NOTE, id) FROM STDIN (FORMAT CSV, HEADER MATCH, FREEZE on, ENCODING 'UTF-8')",
        "note,\"id\"\na,1\n",
        &["2: 1|~|a"],
    );
    check("(name) FROM STDIN CSV", "a\n\n\\.\nb\n", &["1: ~|a|~", "2: ~|~|~", "3: ~|\\.|~", "4: ~|b|~"]);
}

#[test]
fn files_as_people_save_them_load_alike() {
    for data in [
        "id,name,note\n1,a,b\n2,c,d",
        "ID,Name,Note\r\n1,a,b\r\n2,c,\"d\"\r\n",
        "id,name,note\r1,a,b\r2,c,d\r",
        "\u{feff}\"id\",name,note\n 1 ,a,b\r\n2,c,d\n\n\r\n",
        "id,name,note\r\n1,a,b\r\n2,c,d\r\n\\.\r\n",
    ] {
        check("FROM STDIN WITH CSV HEADER", data, &["2: 1|a|b", "3: 2|c|d"]);
    }
    check(CSV, "\u{feff}1,a,b\n\n2,c,d\n", &["1: 1|a|b", "3: 2|c|d"]);
}

#[test]
fn a_bad_row_is_named_as_postgresql_names_it() {
    let cases: [(&str, &[u8], &str); 9] = [
        (
            CSV,
            b"1,\"a\nb\",c\nx,a,b\n",
            "22P02 invalid input syntax for type integer: \"x\" @ COPY t, line 3, column id: \"x\"",
        ),
        (CSV, b"1,a,b\n2,a\n", "22P04 missing data for column \"note\" @ COPY t, line 2: \"2,a\""),
        (CSV, b"1,a,b,c\r\n", "22P04 extra data after last expected column @ COPY t, line 1: \"1,a,b,c\""),
        (
            CSV,
            b"1,a,b\n2,\"a,b\n3,a,b\n",
            "22P04 unterminated CSV quoted field @ COPY t, line 2: \"2,\"a,b\"",
        ),
        (CSV, b"1,a,b\n2,a\rb,c\n", "22P04 unquoted carriage return found in data @ COPY t, line 2: \"2,a\""),
        (
            CSV,
            b"1,a,b\n2,caf\xe9,b\n",
            "22021 invalid byte sequence for encoding \"UTF8\": 0xe9 0x2c 0x62 @ COPY t, line 2",
        ),
        (
            TEXT,
            b"1\t\\0\tb\n",
            "22021 invalid byte sequence for encoding \"UTF8\": 0x00 @ COPY t, line 1: \"1\t\\0\tb\"",
        ),
        (
            TEXT,
            b"1\ta\tb\\.\n",
            "22P04 end-of-copy marker is not alone on its line @ COPY t, line 1: \"1\ta\tb\\.\"",
        ),
        (
            "FROM STDIN (HEADER MATCH)",
            b"id\tName\tnote\n",
            "22P04 column name mismatch in header line field 2: got \"Name\", expected \"name\" @ COPY t, line 1: \"id\tName\tnote\"",
        ),
    ];
    for (rest, data, expected) in cases {
        let error = refusal(rest, data);
        assert_eq!(
            format!("{} {} @ {}", error.state.as_str(), error.message, error.context.as_deref().unwrap()),
            expected
        );
    }
}

#[test]
fn a_hint_names_the_likely_cause() {
    let cases: [(&str, &[u8], &str); 13] = [
        (CSV, b"1;a;b\n", "DELIMITER ';'"),
        (CSV, b"1\ta\tb\n", "DELIMITER E'\\t'"),
        (TEXT, b"1,a,b\n", "FORMAT csv"),
        (CSV, b"ID,Name,Note\n1,a,b\n", "Add HEADER"),
        ("FROM STDIN CSV HEADER", b"Report\nid,name,note\n1,a,b\n", "title"),
        ("FROM STDIN CSV HEADER", b"name,id,note\na,1,b\n", "another order"),
        (CSV, b"1,a,b\nTotal\n", "total"),
        (CSV, b"NA,a,b\n", "NULL 'NA'"),
        (CSV, b"\"\",a,b\n", "FORCE_NULL"),
        (CSV, b"\"1,000\",a,b\n", "thousands"),
        (CSV, b"1,a,b,\n", "empty fields"),
        (CSV, b"\xff\xfe1\0,\0a\0,\0b\0", "UTF-16"),
        (CSV, b"1,\xc9ire,b\n", "Latin-1"),
    ];
    for (rest, data, expected) in cases {
        let error = refusal(rest, data);
        assert!(error.hint.as_ref().is_some_and(|hint| hint.contains(expected)), "{error:?}");
    }
}

#[test]
fn other_forms_and_bad_options_are_refused() {
    for (rest, state) in [
        ("FROM PROGRAM 'true'", "0A000"),
        ("FROM STDIN BINARY", "22P04"),
        ("FROM STDIN (ON_ERROR shrug)", "22023"),
        ("FROM STDIN (ENCODING 'sjis')", "0A000"),
        ("FROM STDIN (QUOTE '\"')", "0A000"),
        ("FROM STDIN (DELIMITER '||')", "0A000"),
        ("FROM STDIN (DELIMITER 'n')", "22023"),
        ("FROM STDIN (FORMAT json)", "22023"),
        ("FROM STDIN (FORMAT csv, NULL ',')", "22023"),
        ("FROM STDIN (FORMAT csv, QUOTE ',')", "22023"),
        ("FROM STDIN (HEADER, HEADER)", "42601"),
        ("FROM STDIN (HEADER maybe)", "42601"),
        ("FROM STDIN (COLOUR 'red')", "42601"),
        ("FROM STDIN CSV HEADERS", "42601"),
        ("(id, id) FROM STDIN", "42701"),
        ("(nope) FROM STDIN", "42703"),
        ("(id) FROM STDIN (FORMAT csv, FORCE_NULL (name))", "42P10"),
    ] {
        assert_eq!(refusal(rest, "").state.as_str(), state, "{rest}");
    }
}

#[test]
fn a_row_has_a_size_limit() {
    let piece = vec![b'x'; 1 << 20];
    let stream = std::iter::once(&b"1,a,b\n2,\""[..])
        .chain(std::iter::repeat_n(&piece[..], (RECORD_BYTES_MAX >> 20) + 1));
    let error = load(CSV, stream, RECORD_BYTES_MAX).unwrap_err();
    assert_eq!((error.state.as_str(), error.context.as_deref()), ("54000", Some("COPY t, line 2")));
}

fn cut_anywhere<'a>(mut data: &'a [u8], random: &mut StdRng) -> Vec<&'a [u8]> {
    std::iter::from_fn(|| data.split_off(..random.random_range(0..90).min(data.len().max(1)))).collect()
}

fn random_text(random: &mut StdRng, pieces_max: usize) -> String {
    let pieces =
        ["a", "1", "é", " ", ",", "\t", "\"", "\\", "\\.", "\n", "\r", "N", "a longer piece of plain text"];
    (0..random.random_range(0..pieces_max)).map(|_| pieces[random.random_range(0..pieces.len())]).collect()
}

/// A statement, its delimiter and NULL string, and how it spells a value.
type Spelling = (&'static str, &'static str, &'static str, fn(&str) -> String);

const SPELLINGS: [Spelling; 3] = [
    (TEXT, "\t", "\\N", |text| {
        text.replace('\\', "\\\\").replace('\t', "\\t").replace('\n', "\\\n").replace('\r', "\\r")
    }),
    (CSV, ",", "", |text| format!("\"{}\"", text.replace('"', "\"\""))),
    ("FROM STDIN CSV ESCAPE '\\'", ",", "", |text| {
        format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
    }),
];

#[test]
fn any_rows_come_back_however_the_stream_is_cut() {
    let mut random = StdRng::seed_from_u64(6);
    for (rest, delimiter, null, spell) in SPELLINGS.into_iter().cycle().take(300) {
        let (mut data, mut expected) = (String::new(), Vec::new());
        let line_end = if random.random() { "\n" } else { "\r\n" };
        for id in 0..random.random_range(0..30) {
            let mut value = || random.random_bool(0.8).then(|| random_text(&mut random, 8));
            let values = vec![Some(id.to_string()), value(), value()];
            let fields: Vec<_> =
                values.iter().map(|value| value.as_deref().map_or(null.to_owned(), spell)).collect();
            data += &(fields.join(delimiter) + line_end);
            expected.push((data.matches('\n').count() as u64, values));
        }
        let pieces = cut_anywhere(data.as_bytes(), &mut random);
        assert_eq!(load(rest, pieces, random.random_range(1..300)).unwrap(), expected, "{data:?}");
    }
}

#[test]
fn junk_gives_the_same_rows_or_error_however_it_is_cut() {
    let mut random = StdRng::seed_from_u64(7);
    for (rest, ..) in SPELLINGS.into_iter().cycle().take(3000) {
        let (rest, data) = (format!("(name) {rest}"), random_text(&mut random, 25));
        let pieces = cut_anywhere(data.as_bytes(), &mut random);
        assert_eq!(
            load(&rest, pieces, random.random_range(1..40)),
            load(&rest, [data.as_bytes()], 1 << 20),
            "{data:?}"
        );
    }
}
