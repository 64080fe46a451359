//! Data as people save it.

mod cache;
mod chat;
mod corpora;
mod earlier;
mod forms;
mod support;

use girandole::Batch;
use girandole::models::{Dataset, LanguageModel};

use crate::support::*;

fn open(name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset, String> {
    let config =
        r#"{"model_type": "gpt2", "vocab_size": 240, "n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 1}"#;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    Dataset::open(folder.path().join(name), &LanguageModel::from_config(config).unwrap(), None)
        .map_err(|error| error.to_string())
}

/// Each row's inputs and labels.
type Table = Vec<(Vec<f64>, Vec<f64>)>;

fn table(data: &Dataset) -> Table {
    data.batches(1)
        .map(Result::unwrap)
        .map(|row| (values(&row.inputs(0..1).unwrap()[0]), values(&row.labels(0..1).unwrap()[0])))
        .collect()
}

#[test]
fn text_is_cut_into_windows_that_score_every_token_once() {
    let rows = table(&open("a.txt", "abcdefghijk").unwrap());
    let codes = |text: &str| text.bytes().map(f64::from).collect::<Vec<_>>();
    assert_eq!(rows, [(codes("abcdefgh"), codes("bcdefghi")), (codes("ij"), codes("jk"))]);

    let (training, held_out) = open("a.txt", "abcdefghij").unwrap().hold_out(0.3).unwrap();
    assert_eq!(
        (table(&training), table(&held_out)),
        (vec![(codes("abcdef"), codes("bcdefg"))], vec![(codes("hi"), codes("ij"))])
    );
    assert!(training.hold_out(0.9).is_err());
}

#[test]
fn text_with_a_mark_or_other_line_endings_is_the_clean_text() {
    let clean = "один\n\n二\n";
    for saved in [format!("\u{feff}{clean}"), clean.replace('\n', "\r\n"), clean.replace('\n', "\r")] {
        assert_eq!(table(&open("A.TXT", &saved).unwrap()), table(&open("a.txt", clean).unwrap()), "{saved:?}");
    }
    for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let saved: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(bytes).collect();
        assert_eq!(table(&open("a.txt", saved).unwrap()), table(&open("a.txt", clean).unwrap()));
    }
}

#[test]
fn rows_as_people_save_them_are_the_clean_rows() {
    let clean = "{\"input_ids\": [1, 2, 3], \"labels\": [-100, -100, 3]}\n{\"text\": \"né\"}\n";
    let expected = vec![(vec![1.0, 2.0], vec![-100.0, 3.0]), (vec![110.0, 195.0], vec![195.0, 169.0])];
    let variants = [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n \r\n")),
        clean.trim_end().replace('é', "\\u00e9"),
        clean
            .replace('}', ", \"id\": {\"labels\": 3}}")
            .replace("\"text\"", "\"labels\": 1, \"input_ids\": null, \"text\""),
        clean.replace("[1, 2, 3], \"labels\": [", "[0, 1.0, 2, 3], \"attention_mask\": [0, 1, 1, 1], \"labels\": [0, "),
        clean.replace('}', r#", "score": NaN, "range": [-Infinity, 1e999], "cut": "\ud83d", "note": "\"NaN"}"#),
        format!("[\n  {}\n]\n", clean.trim_end().replace('\n', ",\n  ").replace('}', ", \"score\": NaN}")),
    ];
    for (saved, name) in
        variants.iter().flat_map(|saved| ["ROWS.JSONL", "rows.json", "rows.jsonl.00"].map(|name| (saved, name)))
    {
        assert_eq!(table(&open(name, saved).unwrap()), expected, "{name}: {saved:?}");
    }
    assert_eq!(table(&open("rows.txt", clean).unwrap()), expected);
}

#[test]
fn long_rows_are_cut_and_counted_and_padding_is_per_microbatch() {
    let data = open("a.jsonl", "{\"text\": \"abcdefghi\"}\n{\"text\": \"abcdefgh\"}\n{\"text\": \"abc\"}").unwrap();
    assert_eq!((data.cut_rows(), &table(&data)[0]), (1, &table(&data)[1]));
    let batch = data.batches(3).next().unwrap().unwrap();
    assert_eq!(
        (batch.inputs(1..3).unwrap()[0].dims(), batch.inputs(2..3).unwrap()[0].dims()),
        (&[2, 7][..], &[1, 2][..])
    );
}

#[test]
fn bad_data_is_refused_with_its_file_line_and_value() {
    let cases: [(&str, &[u8], &[&str]); 17] = [
        ("a.txt", b"", &["empty"]),
        ("a.jsonl", b"\xef\xbb\xbf\r\n\n", &["empty"]),
        ("a.txt", b"a", &["fewer than 2"]),
        ("a.txt", b"one\ncaf\xe9", &["line 2", "0xe9", "UTF-8"]),
        ("a.txt", b"\xff\xfe\0\0a\0\0\0", &["save the file as UTF-8"]),
        ("a.txt", "\n\n😀".as_bytes(), &["line 3", "240"]),
        ("a.jsonl", b"{\"text\": \"ab\"}\n\n{\"text\": \"a", &["line 3", "{\"text\": \"a"]),
        ("a.jsonl", b"{\"input_ids\": [1, 999]}", &["line 1", "999"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2.5]}", &["line 1", "2.5"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2], \"labels\": [2]}", &["1 labels for 2"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2], \"labels\": [1, -1]}", &["label -1"]),
        ("a.jsonl", b"{\"prompt\": \"a\"}", &["neither text nor input_ids"]),
        ("a.json", b"[{\"text\": \"ab\"},\n3]", &["line 2", "`3`"]),
        ("a.json", b"[{\"text\": \"ab\"},\n{\"text\"", &["line 2", "array of rows"]),
        ("a.jsonl", b"{\"text\": NaN}", &["line 1", "text", "not finite"]),
        ("rows.00", b"xt\": \"a\"}\n{\"text\": \"ab\"}", &["line 1", "data format"]),
        ("rows", b"{\"title\": []}", &["neither text nor input_ids", "data format"]),
    ];
    for (name, bytes, parts) in cases {
        assert_mentions(&open(name, bytes).err().unwrap(), &[&[name], parts].concat());
    }
}

/// The inputs and labels of each document of one row of the tokens 1 to 6 with these keys.
fn documents(keys: &str) -> Result<Table, String> {
    let data = open("a.jsonl", format!("{{\"input_ids\": [1, 2, 3, 4, 5, 6], {keys}}}"))?;
    let batch = data.batches(1).next().unwrap().unwrap();
    let document = |at| (values(&batch.inputs(at..at + 1).unwrap()[0]), values(&batch.labels(at..at + 1).unwrap()[0]));
    Ok((0..batch.rows()).map(document).collect())
}

#[test]
fn masks_take_labels_away() {
    let expected = documents(r#""labels": [-100, -100, -100, 4, 5, -100]"#).unwrap();
    for keys in [
        r#""completion_mask": [0, 0, 0, 1, 1, 0]"#,
        r#""assistant_masks": [false, false, false, true, true, false]"#,
        r#""loss_mask": [0, 0, 0, 1.0, 1.0, 0], "weight": 1, "token_type_ids": [0, 0, 0, 0, 0, 0]"#,
        r#""completion_mask": [0, 0, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 1, 1, 0], "document_ids": ["a"]"#,
        r#""completion_mask": [0, 0, 0, 1, 1, 1], "labels": [1, 2, 3, 4, 5, -100], "position_ids": [0, 1, 2, 3, 4, 5]"#,
    ] {
        assert_eq!(documents(keys).unwrap(), expected, "{keys}");
    }
}

#[test]
fn each_document_of_a_packed_row_is_a_row_of_its_own() {
    let expected = [(vec![1.0], vec![2.0]), (vec![3.0, 4.0], vec![4.0, 5.0])];
    let padded = r#""labels": [1, 2, 3, 4, 5, -100]"#;
    for keys in [
        r#""position_ids": [0, 1, 0, 1, 2, 0]"#,
        r#""seq_lengths": [2, 3, 1]"#,
        r#""seq_lengths": [2, 3], "attention_mask": [1, 1, 1, 1, 1, 0]"#,
        r#""cu_seq_lens_q": [0, 2, 5, 6, 6], "max_length_q": 3"#,
        r#""seq_idx": [0, 0, 1, 1, 1, 2]"#,
        r#""attention_mask": [1, 1, 2, 2, 2, 0]"#,
        &format!(r#""input_pos": [0, 1, 0, 1, 2, 3], "seq_lens": [2, 3, 1], {padded}"#),
    ] {
        assert_eq!(documents(keys).unwrap(), expected, "{keys}");
    }
}

#[test]
fn any_other_key_that_would_change_the_loss_is_refused_by_name() {
    for keys in [
        r#""position_ids": [2, 3, 4, 5, 6, 7]"#,
        r#""position_ids": [0, 1, 2, 3, 4, 5], "seq_lengths": [3, 3]"#,
        r#""position_ids": [0, 1]"#,
        r#""seq_lengths": [2, 3]"#,
        r#""seq_lengths": [7, -1]"#,
        r#""loss_mask": [0, 0, 0, 0.5, 1, 1]"#,
        r#""completion_mask": [0, 0, 0, 2, 1, 1]"#,
        r#""completion_mask": NaN"#,
        r#""mask": [true, true, true, false, false, false]"#,
        r#""shift_labels": [2, 3, 4, 5, 6, -100]"#,
        r#""token_type_ids": [0, 0, 0, 1, 1, 1]"#,
        r#""weight": 0.5"#,
    ] {
        assert_mentions(&documents(keys).unwrap_err(), &["line 1", keys.split('"').nth(1).unwrap()]);
    }
    for keys in [r#""completion_mask": [0, 1]"#, r#""labels": [-100, 98]"#, r#""prompt": "a", "completion": "b""#] {
        let error = open("a.jsonl", format!("{{\"text\": \"ab\", {keys}}}")).err().unwrap();
        assert_mentions(&error, &["line 1", keys.split('"').nth(1).unwrap()]);
    }
}

#[test]
fn labels_that_are_not_read_are_refused_only_if_they_are_for_each_token() {
    for (tokens, key) in [
        (r#""text": "ab""#, "labels"),
        (r#""input_ids": [97, 98]"#, "label"),
        (r#""input_ids": [97, 98]"#, "label_ids"),
    ] {
        let rows = |second: &str| format!("{{{tokens}, \"{key}\": [3, 5]}}\n{{{tokens}, \"{key}\": {second}}}");
        assert_eq!(table(&open("a.jsonl", rows("[1]")).unwrap()), vec![(vec![97.0], vec![98.0]); 2]);
        assert_mentions(&open("a.jsonl", rows("[1, 2]")).err().unwrap(), &[key, "would change the loss"]);
        assert_mentions(&open("a.jsonl", rows("[-100]")).err().unwrap(), &[key, "line 2"]);
    }
}

#[test]
fn llama_takes_no_notice_of_token_types() {
    let (folder, model) = (tempfile::tempdir().unwrap(), LanguageModel::open(reference("llama-tiny")).unwrap());
    let path = folder.path().join("a.jsonl");
    std::fs::write(&path, r#"{"input_ids": [1, 2, 3], "token_type_ids": [0, 1, 1]}"#).unwrap();
    assert_eq!(table(&Dataset::open(path, &model, None).unwrap()), [(vec![1.0, 2.0], vec![2.0, 3.0])]);
}
