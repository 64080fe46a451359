//! Positions in the data that were saved when all tokens were held in memory. Never write these figures again.

use girandole::Checkpoint;

use super::support::*;
use crate::programs::*;
use crate::support::*;

#[test]
fn earlier_checkpoints_have_the_same_positions_hashes_and_order_of_rows() {
    let folder = Folder::new();
    folder.write("words.txt", String::from_iter((0..50_000).map(|line| format!("{line} otter walks, café.\n"))));
    folder.write("digits.txt", String::from_iter((0..50_000).map(|number| format!("{number} "))));
    let of = |case: &str| format!("--model {0}/model --data {0}/data.jsonl", fault(case).display());
    let words = of("double-bos").split(" --data").next().unwrap().to_string()
        + " --data words.txt --seq-len 16 --eval-fraction 0.001 --append-eos";
    // With a rate of 0, the loss tells which rows a step had.
    let cases: [(&str, [u64; 3], f64); 6] = [
        (&words, [64866, 1836798487224972408, 15451400994090743478], 6.699896),
        ("--data digits.txt", [9028, 6017644603084612964, 5922860096341254524], 4.775423),
        ("--seq-len 9 --eval-fraction 0.2", [30, 15264573325303958762, 10910373946594830828], 4.870822),
        (&of("packed-rows"), [12, 3185422129445827221, 2779505556885264754], 6.685316),
        (&of("loss-masks"), [12, 17361338801350994189, 3282544566343470366], 6.670220),
        (&of("double-bos"), [12, 7825645338042209394, 13945598114556689207], 6.617533),
    ];
    for (flags, [rows, sample, digest], loss) in cases {
        let run = format!("{flags} --batch-size 4 --lr 0 --checkpoint {digest} --resume --metrics {digest}.jsonl");
        (1..=2).for_each(|steps| drop(succeed(&mut gpt(&folder.path(""), &format!("{run} --steps {steps}")))));
        let checkpoint = Checkpoint::newest(folder.path(&digest.to_string())).unwrap().unwrap();
        let position =
            format!(r#"{{"shuffle":0,"epoch":0,"row":8,"data":[{rows},{sample}],"digest":{digest},"reader":1}}"#);
        assert_eq!(checkpoint.note("data_position"), Some(position.as_str()));
        let lines = metrics(&folder.path(&format!("{digest}.jsonl")));
        assert_near(lines.iter().rev().find_map(|line| line["loss"].as_f64()).unwrap(), loss, 1e-5, flags);
    }
}

#[test]
fn an_adapters_checkpoint_of_version_0_1_resumes_with_that_versions_losses() {
    let (folder, case) = (Folder::new(), reference("llama-lora"));
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-0.1/adapter-run");
    copy_folder(&fixture, &folder.path("run"));
    let model = format!("--model {0} --adapter {0}/adapter --data {0}/data.jsonl", case.display());
    let flags =
        "--batch-size 4 --lr 3e-4 --weight-decay 0.01 --steps 4 --replicas 2 --checkpoint run --resume --metrics m";
    succeed(&mut gpt(&folder.path(""), &format!("{model} {flags}")));
    let losses: Vec<_> = metrics(&folder.path("m")).iter().map(|line| line["loss"].as_f64().unwrap()).collect();
    assert_near(losses[0], 4.7895894342539265, 1e-6, "step 3");
    assert_near(losses[1], 4.6802981694539385, 1e-6, "step 4");
}
