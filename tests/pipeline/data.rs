//! Data as people save it.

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
fn table(data: &Dataset) -> Vec<(Vec<f64>, Vec<f64>)> {
    data.batches(1).map(|row| (values(&row.inputs(0..1).unwrap()[0]), values(&row.labels(0..1).unwrap()[0]))).collect()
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
    ];
    for saved in variants {
        assert_eq!(table(&open("ROWS.JSONL", &saved).unwrap()), expected, "{saved:?}");
    }
}

#[test]
fn long_rows_are_cut_and_counted_and_padding_is_per_microbatch() {
    let data = open("a.jsonl", "{\"text\": \"abcdefghi\"}\n{\"text\": \"abcdefgh\"}\n{\"text\": \"abc\"}").unwrap();
    assert_eq!((data.cut_rows(), &table(&data)[0]), (1, &table(&data)[1]));
    let batch = data.batches(3).next().unwrap();
    assert_eq!(
        (batch.inputs(1..3).unwrap()[0].dims(), batch.inputs(2..3).unwrap()[0].dims()),
        (&[2, 7][..], &[1, 2][..])
    );
}

#[test]
fn bad_data_is_refused_with_its_file_line_and_value() {
    let cases: [(&str, &[u8], &[&str]); 13] = [
        ("a.txt", b"", &["empty"]),
        ("a.jsonl", b"\xef\xbb\xbf\r\n\n", &["empty"]),
        ("a.txt", b"a", &["fewer than 2"]),
        ("a.txt", b"one\ncaf\xe9", &["line 2", "0xe9", "UTF-8"]),
        ("a.txt", b"\xff\xfea\0", &["UTF-16"]),
        ("a.txt", "\n\n😀".as_bytes(), &["line 3", "240"]),
        ("a.jsonl", b"{\"text\": \"ab\"}\n\n{\"text\": \"a", &["line 3", "{\"text\": \"a"]),
        ("a.jsonl", b"{\"input_ids\": [1, 999]}", &["line 1", "999"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2.5]}", &["line 1", "2.5"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2], \"labels\": [2]}", &["1 labels for 2"]),
        ("a.jsonl", b"{\"input_ids\": [1, 2], \"labels\": [1, -1]}", &["label -1"]),
        ("a.jsonl", b"{\"prompt\": \"a\"}", &["neither text nor input_ids"]),
        ("a.json", b"[{\"text\": \"ab\"}]", &["one JSON object a line"]),
    ];
    for (name, bytes, parts) in cases {
        assert_mentions(&open(name, bytes).err().unwrap(), &[&[name], parts].concat());
    }
}
