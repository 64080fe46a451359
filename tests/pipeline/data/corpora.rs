//! Several files, of every kind.

use std::fs;
use std::io::Write;

use girandole::models::{DataFormat, DataOptions, Dataset};

use super::support::*;
use crate::programs::*;
use crate::support::*;

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

fn bare(tokens: impl IntoIterator<Item = u64>, width: usize) -> Vec<u8> {
    tokens.into_iter().flat_map(|token| token.to_le_bytes().into_iter().take(width)).collect()
}

#[test]
fn files_are_read_in_the_order_given_and_folders_by_name() {
    let folder = Folder::new();
    folder.write("z.bin", bare(10..16, 2));
    folder.write("d/b/1.jsonl.gz", gzip(r#"{"input_ids": [20, 21]}"#));
    folder.write("d/a.txt.zst", zstd("<s></s><s>"));
    folder.write("d/c.txt", r#"{"input_ids": [30, 31]}"#);
    for other in ["d/README.md", "d/.git/config", "d/_SUCCESS", "d/dataset_info.json"] {
        folder.write(other, "not data");
    }
    folder.write("d/empty.jsonl", "\n");
    let data = folder.open("z.bin d", &DataOptions::new().length(3)).unwrap();
    let expected = [vec![10, 11, 12, 13], vec![13, 14, 15], vec![1, 2, 1], vec![20, 21], vec![30, 31]];
    assert_eq!(tokens(&data), expected);
    assert_mentions(&data.warnings().concat(), &["2 files", "README.md", "empty.jsonl is left out"]);
    fs::create_dir(folder.path("none")).unwrap();
    assert_mentions(&folder.open("z.bin none", &DataOptions::new()).err().unwrap(), &["none", "no data files"]);
}

#[test]
fn rows_are_the_same_however_they_are_split_or_compressed() {
    let (folder, rows) = (Folder::new(), prose_rows(700_000));
    let expected = folder.read("a.jsonl", &rows).unwrap().digest();
    let (first, second) = rows.split_at(rows[..rows.floor_char_boundary(999)].rfind('\n').unwrap());
    let array = format!("[{}]", rows.trim_end().replace('\n', ",\r\n"));
    folder.write("parts/1.jsonl", first);
    folder.write("parts/2.jsonl.zst", zstd(second));
    assert_eq!(folder.open("parts", &DataOptions::new()).unwrap().digest(), expected);
    for (name, bytes) in [
        ("a.jsonl.gz", [gzip(first), gzip(second)].concat()),
        ("unnamed", [zstd(first), zstd(second)].concat()),
        ("a.json", array.into_bytes()),
    ] {
        assert_eq!(folder.read(name, bytes).unwrap().digest(), expected, "{name}");
    }
}

#[test]
fn a_text_that_is_read_in_parts_gets_the_tokens_of_the_whole() {
    let (folder, text) = (Folder::new(), prose(1_300_000));
    let expected = folder.model().tokenizer().encode(&text).unwrap();
    let joined = |data: Dataset| {
        [&tokens(&data)[0][..1], &tokens(&data).iter().flat_map(|row| row[1..].to_vec()).collect::<Vec<_>>()].concat()
    };
    assert!(joined(folder.read("a.txt", text.replace('\n', "\r\n")).unwrap()) == expected);
    folder.write("a.jsonl", serde_json::json!({ "text": text }).to_string());
    assert!(joined(folder.open("a.jsonl", &DataOptions::new().pack(true)).unwrap()) == [expected, vec![2]].concat());
    let error = folder.read("a.txt", [text.as_bytes(), b"\xff"].concat()).err().unwrap();
    assert_mentions(&error, &[&format!("line {}:", text.matches('\n').count() + 1), "0xff"]);
}

#[test]
fn parquet_has_the_rows_that_json_lines_has() {
    let (folder, table) = (Folder::with_template(&template("reasoning")), fs::read(fixture("rows.parquet")).unwrap());
    let expected = folder.read("a.jsonl", fs::read(fixture("rows.jsonl")).unwrap()).unwrap();
    for (name, bytes) in [("a.parquet", table.clone()), ("unnamed", table.clone()), ("a.parquet.gz", gzip(&table))] {
        let found = folder.read(name, bytes).unwrap();
        assert_eq!((folder.shown(&found), found.digest()), (folder.shown(&expected), expected.digest()));
    }
}

#[test]
fn a_parquet_file_that_is_damaged_anywhere_gives_an_error_or_its_own_tokens() {
    let (folder, table) = (Folder::with_template(&template("reasoning")), fs::read(fixture("rows.parquet")).unwrap());
    let (model, path, mut refused) = (folder.model(), folder.path("a.parquet"), 0);
    let expected = folder.read("a.parquet", &table).unwrap().digest();
    // Only pages have checksums. The description of the columns follows them.
    let pages_end = table.len() - 8 - u32::from_le_bytes(*table[table.len() - 8..].first_chunk().unwrap()) as usize;
    for at in (0..table.len()).step_by(7) {
        let mut damaged = table.clone();
        damaged[at] ^= 0x15;
        fs::write(&path, damaged).unwrap();
        match Dataset::open(&path, &model, None) {
            Ok(data) => assert!(at >= pages_end || data.digest() == expected, "byte {at}"),
            Err(error) => refused += usize::from(error.to_string().contains("a.parquet")),
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn bare_tokens_are_read_at_either_width_and_with_a_header() {
    let (folder, expected) = (Folder::new(), [Vec::from_iter(260..300)]);
    let header = |start: u64| bare([start, 1, 40].into_iter().chain([0; 253]), 4);
    for bytes in [
        bare(260..300, 2),
        [header(20240520), bare(260..300, 2)].concat(),
        [header(20240801), bare(260..300, 4)].concat(),
    ] {
        assert_eq!(tokens(&folder.read("a.bin", &bytes).unwrap()), expected);
        assert_eq!(tokens(&folder.read("a.bin.gz", gzip(bytes)).unwrap()), expected);
    }
    folder.write("d/a.bin", bare(260..300, 4));
    folder.write("d/b.jsonl", r#"{"input_ids": [1, 2]}"#);
    let data = folder.open("d", &DataOptions::new().format(DataFormat::U32)).unwrap();
    assert_eq!(tokens(&data), [expected[0].clone(), vec![1, 2]]);
    assert_eq!(
        folder.read("text.bin", prose(300)).unwrap().digest(),
        folder.read("a.txt", prose(300)).unwrap().digest()
    );
}

#[test]
fn a_damaged_or_foreign_file_is_refused_with_its_name_and_place() {
    let (folder, rows) = (Folder::new(), prose_rows(200_000));
    let half = |bytes: Vec<u8>| bytes[..bytes.len() / 2].to_vec();
    let table = |name: &str| fs::read(fixture(name)).unwrap();
    let mut wrong_sum = gzip("otter\nheron");
    *wrong_sum.iter_mut().nth_back(5).unwrap() ^= 1;
    let cases: [(&str, Vec<u8>, &[&str]); 18] = [
        ("a.txt.gz", b"<html>404</html>".into(), &["not compressed"]),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\n".into(), &["Git LFS"]),
        ("a.jsonl.gz", half(gzip(&rows)), &["line", "gzip", "cut short"]),
        ("a.jsonl.zst", half(zstd(&rows)), &["line", "zstd", "cut short"]),
        ("a.txt.gz", wrong_sum, &["line 2", "damaged"]),
        ("a.txt.gz", Vec::new(), &["cut short"]),
        ("a.jsonl.gz", gzip(format!("{rows}{{")), &[&format!("line {}:", rows.lines().count() + 1)]),
        ("a.json", b"[{\"text\": \"a\"}]\n[]".into(), &["line 2", "more follows"]),
        ("a.parquet", half(table("rows.parquet")), &["cut short"]),
        ("a.parquet", table("no-column.parquet"), &["--columns", "`content`"]),
        ("a.parquet", table("null.parquet"), &["row 2", "neither text"]),
        ("a.parquet", table("numbers.parquet"), &["row 1", "must be a string"]),
        ("a.bin", bare([1, 2, 320], 2), &["token 3", "320"]),
        ("a.bin", vec![1, 0, 2, 0, 3], &["token 3", "cut short"]),
        ("a.bin", bare(10..50, 4), &["u32"]),
        (
            "a.bin",
            [bare([20240520, 1, 9].into_iter().chain([0; 253]), 4), bare(1..5, 2)].concat(),
            &["4 tokens", "says 9"],
        ),
        ("a.bin", b"\x93NUMPY\x01\0".into(), &["NumPy"]),
        ("a.jsonl.xz", b"\xfd7zXZ\0\0".into(), &["xz"]),
    ];
    folder.write("fine.txt", "otter walks");
    for (name, bytes, parts) in cases {
        folder.write(name, bytes);
        let error = folder.open(&format!("fine.txt {name}"), &DataOptions::new()).err().unwrap();
        assert_mentions(&error, &[&[name], parts].concat());
    }
}

#[test]
fn packing_keeps_documents_whole_loses_no_token_and_scores_none_that_was_not() {
    let folder = Folder::new();
    let rows = [
        r#"{"input_ids": [10, 11, 12, 13, 14, 15], "labels": [-100, -100, 12, 9, 14, 15]}"#,
        r#"{"input_ids": [20, 2]}"#,
    ];
    folder.write("d/a.jsonl", [rows[0], rows[1], r#"{"prompt": "<s><s>", "completion": "<unk>"}"#].join("\n"));
    folder.write("d/b.txt", "<s>");
    folder.write("d/c.bin", bare([30, 31], 2));
    let data = folder.open("d", &DataOptions::new().pack(true).length(4)).unwrap();
    assert_eq!((data.rows(), data.cut_tokens(), data.longest_row()), (4, 0, 4));
    let rows =
        Vec::from_iter(data.batches(1).map(|batch| Vec::from_iter(batch.unwrap().tokens().map(<[u32]>::to_vec))));
    let documents: [&[&[u32]]; 4] =
        [&[&[10, 11, 12, 13, 14]], &[&[14, 15, 2], &[20, 2]], &[&[1, 1, 0, 2]], &[&[1, 2], &[30, 31]]];
    assert_eq!(rows, documents);
    assert_eq!(data.scored_tokens(), 10);
}

#[test]
fn validation_files_are_evaluated_as_a_held_out_end_is() {
    let (folder, rows) = (Folder::new(), fs::read_to_string(reference("gpt2-tiny/data.jsonl")).unwrap());
    let lines: Vec<_> = rows.split_inclusive('\n').collect();
    folder.write("train/a.jsonl", lines[..19].concat());
    folder.write("val-1.jsonl", lines[19..30].concat());
    folder.write("val-2.jsonl.gz", gzip(lines[30..].concat()));
    let run = |flags: &str| {
        succeed(&mut gpt(&folder.path(""), &format!("--eval-every 2 --metrics m {flags}")));
        metrics(&folder.path("m"))
    };
    let found = run("--data train --eval-data val-1.jsonl val-2.jsonl.gz --transport tcp");
    assert_eq!(
        (found.iter().filter(|line| line["eval_loss"].is_f64()).count(), &found),
        (4, &run("--eval-fraction 0.5"))
    );

    let refused = |flags: &str, parts: &[&str]| fail(&mut gpt(&folder.path(""), flags), 2, parts);
    folder.write("unscored.jsonl", r#"{"input_ids": [1]}"#);
    refused("--eval-data unscored.jsonl", &["--eval-data has no scored tokens"]);
    refused("--eval-data missing", &["--eval-data", "missing"]);
    refused("--eval-data val-1.jsonl --eval-fraction 0.1", &["--eval-data", "--eval-fraction"]);
    refused("--data train --metrics train/logs/m", &["--metrics train/logs/m", "read as data"]);
    refused("--data train/a.jsonl --eval-data train", &["not held out"]);
    folder.write("train/test.jsonl", lines[19..].concat());
    assert_eq!(run("--data train --eval-data train/test.jsonl"), found);
}
