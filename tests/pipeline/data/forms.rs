//! Data in the forms in which people have it: tables, Alpaca, other names for columns, and folders with more in them.

use girandole::models::DataOptions;
use serde_json::json;

use super::support::*;
use crate::programs::*;
use crate::support::*;

fn with_columns(columns: &str) -> DataOptions {
    DataOptions::new().columns(columns.parse().unwrap())
}

#[test]
fn a_table_of_text_has_the_rows_of_json_however_it_was_saved() {
    let folder = Folder::new();
    let rows = [json!({"prompt": "a, \"b\"; c", "completion": "d\ne"}), json!({"prompt": "7", "completion": "8"})];
    let expected = tokens(&folder.read("a.jsonl", format!("{}\n{}", rows[0], rows[1])).unwrap());
    let csv = "prompt,completion\n\"a, \"\"b\"\"; c\",\"d\ne\"\n7,8\n";
    let tsv = "id\tprompt\tcompletion\n1\ta, \"b\"; c\t\"d\ne\"\n2\t7\t8";
    let wide: Vec<u8> = [0xfeff].into_iter().chain(tsv.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for (name, bytes) in [
        ("a.csv", csv.into()),
        ("a.CSV", format!("\u{feff}\n{}\n,\n", csv.replace('\n', "\r\n")).into_bytes()),
        ("a.csv", "sep=;\n Prompt ;COMPLETION\n\"a, \"\"b\"\"; c\";\"d\ne\"\n7;8;;\n".into()),
        ("a.tsv", tsv.into()),
        ("excel.txt", wide),
        ("spread.txt", format!("{:#}", json!(rows)).into_bytes()),
    ] {
        assert_eq!(tokens(&folder.read(name, &bytes).unwrap()), expected, "{}", String::from_utf8_lossy(&bytes));
    }
    let ids = folder.read("a.csv", "input_ids,labels\n\"[5, 6, 7]\",\"[-100, -100, 7]\"").unwrap();
    assert_eq!((tokens(&ids), ids.scored_tokens()), (vec![vec![5, 6, 7]], 1));
}

#[test]
fn an_ambiguous_table_is_refused_with_its_line_and_cause() {
    let folder = Folder::new();
    for (text, parts) in [
        ("question,answer\na,b", &["line 1", "`question`, `answer`", "--columns"][..]),
        ("text\na\n\nb, c\n", &["line 4", "2 cells", "quotes"]),
        ("text\n\"a\nb\"\n\"c\nd\n", &["line 4", "quote"]),
        ("text\n\"Go\" he said\n", &["line 2", "quote"]),
        ("text,Text\na,b", &["twice"]),
    ] {
        assert_mentions(&folder.read("a.csv", text).err().unwrap(), parts);
    }
    assert_eq!(folder.open("a.csv", &DataOptions::new().format("text".parse().ok())).unwrap().rows(), 1);
    assert_mentions(
        &folder.read("a.txt", "{\"q\": \"a\"}\n{\"q\": \"b\"}").err().unwrap(),
        &["--columns", "--data-format text"],
    );
}

#[test]
fn columns_say_which_is_which() {
    let folder = Folder::with_template(&template("plain"));
    folder.write("a.csv", "Question,Answer,text\nok,otter,the");
    folder.write("a.jsonl", json!({"Question": "ok", "Answer": "otter", "text": "the"}).to_string());
    for name in ["a.csv", "a.jsonl"] {
        let shown = |columns: &str| folder.open(name, &with_columns(columns)).map(|data| folder.shown(&data).concat());
        assert_eq!(shown("prompt=Question, completion=Answer").unwrap(), "ok«otter</s>»");
        assert!(shown("instruction=Question,output=Answer").unwrap().ends_with("user: ok</s>assistant:« otter</s>»"));
        assert_mentions(&shown("text=text,system=Sytem").unwrap_err(), &["Sytem"]);
    }
    for bad in ["question", "promt=question", "text=a,text=b"] {
        assert!(bad.parse::<girandole::models::Columns>().is_err(), "{bad}");
    }
}

#[test]
fn text_beside_a_conversation_does_not_get_the_prompt_scored() {
    let (chat, bare) = (Folder::with_template(&template("plain")), Folder::new());
    let messages = json!([{"role": "user", "content": "ok\nthe"}, {"role": "assistant", "content": "otter"}]);
    let alpaca = json!({"instruction": "ok", "input": "the", "output": "otter", "text": "all"});
    for row in [json!({"messages": messages, "text": "all"}), alpaca] {
        let expected = "<s>system: Be brief.</s>user: ok\nthe</s>assistant:« otter</s>»";
        assert_eq!(chat.shown(&chat.read("a.jsonl", row.to_string()).unwrap()), [expected]);
        assert_mentions(&bare.read("a.jsonl", row.to_string()).err().unwrap(), &["--columns text=text"]);
        assert_eq!(bare.shown(&bare.open("a.jsonl", &with_columns("text=text")).unwrap()), ["a«ll»"]);
    }
}

#[test]
fn a_folder_with_other_splits_copies_or_stray_files_is_refused() {
    for (other, part) in [
        ("test-0.jsonl", "another split"),
        ("train.jsonl.bak", "copies"),
        ("train.jsonl.gz", "copies"),
        ("train - Copy.jsonl", "copies"),
        ("load.py", "not named as data"),
    ] {
        let folder = Folder::new();
        for name in ["train.jsonl", "train.jsonl~", "train.1.jsonl", other] {
            folder.write(&format!("set/{name}"), r#"{"text": "an otter"}"#);
        }
        assert_mentions(&folder.open("set", &DataOptions::new()).err().unwrap(), &[other, part, "one by one"]);
        assert_eq!(
            folder.open("set", &DataOptions::new().without([folder.path("set").join(other)])).unwrap().rows(),
            2
        );
    }
}

#[test]
fn each_file_gives_its_share_of_what_is_held_out() {
    let folder = Folder::new();
    for (name, token, rows) in [("a.jsonl", 5, 40), ("b.jsonl", 6, 20)] {
        folder.write(name, format!("{{\"input_ids\": [{token}, {token}]}}\n").repeat(rows));
    }
    folder.write("c.bin", [7, 0].repeat(400));
    let (kept, held) = folder.open("a.jsonl b.jsonl c.bin", &DataOptions::new()).unwrap().hold_out(0.05).unwrap();
    assert_eq!(tokens(&held), [vec![5; 2], vec![5; 2], vec![6; 2], vec![7; 20]]);
    assert_eq!(kept.rows(), 38 + 19 + 2);
}

#[test]
fn a_file_that_is_rewritten_while_it_is_read_is_refused() {
    let folder = Folder::new();
    folder.write("a.jsonl", prose_rows(3_000_000));
    let path = folder.path("a.jsonl");
    let options = DataOptions::new().progress(move |_| std::fs::write(&path, prose_rows(2_900_000)).unwrap());
    assert_mentions(&folder.open("a.jsonl", &options).err().unwrap(), &["a.jsonl", "changed while it was read"]);
}

#[test]
fn a_long_conversation_gets_the_labels_of_a_short_one() {
    let (folder, long) = (Folder::with_template(&template("plain")), prose(400_000));
    let row = json!({"messages": [{"role": "user", "content": long}, {"role": "assistant", "content": "the otter"}]});
    folder.write("a.jsonl", row.to_string());
    let shown = folder.shown(&folder.open("a.jsonl", &DataOptions::new().pack(true).length(1024)).unwrap());
    assert!(
        shown.last().unwrap().ends_with("</s>assistant:« the otter</s>»") && shown.concat().matches('«').count() == 1
    );
}

#[test]
fn a_checkpoint_of_version_0_1_whose_data_now_gives_other_tokens_resumes_and_says_so() {
    let folder = tempfile::tempdir().unwrap();
    copy_folder(
        &std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-0.1/chat-run"),
        &folder.path().join("run"),
    );
    let resume = |steps: u64| {
        let flags = format!("--checkpoint run --resume --lora-rank 1 --lora-targets q_proj --steps {steps}");
        succeed(&mut on_fault(folder.path(), "tool-arguments-string", &flags))
    };
    assert_mentions(&resume(2), &["resuming after step 1", "now gives other tokens"]);
    assert!(!resume(3).contains("other tokens"));
}
