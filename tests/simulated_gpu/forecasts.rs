//! Forecasts beside the peak of each simulated GPU.

use std::process::Command;

use serde_json::Value;

use crate::forecast_cases::{CASES, compare, foretold, prepare};
use crate::gpu::built;

#[test]
#[ignore = "needs the simulated driver"]
fn plan_foretells_each_gpus_peak() {
    let is_foretold = |case: &(&str, &str)| {
        let folder = tempfile::tempdir().unwrap();
        let flags = [prepare(folder.path(), *case), vec!["--device".into(), "cuda".into()]].concat();
        let foretold = foretold(Command::new(built("girandole")), &flags);
        let text = folder.path().join("text");
        std::fs::write(&text, "a".repeat(100_000)).unwrap();
        let mut count = Command::new(built("pipeline_gpt"));
        count.args(&flags).args(["--steps", "2", "--sample", "0", "--no-shuffle", "--no-save", "--data"]).arg(text);
        let output = count.env("SIMULATED_COUNT_INTO", folder.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let peak = |rank: usize| {
            let totals = std::fs::read(folder.path().join(format!("{rank:02}.json"))).unwrap();
            serde_json::from_slice::<Value>(&totals).unwrap()["peak_bytes"].as_f64().unwrap()
        };
        compare(case.1, &foretold, &(0..foretold.len()).map(peak).collect::<Vec<_>>())
    };
    assert_eq!(CASES.into_iter().filter(|case| !is_foretold(case)).map(|case| case.1).collect::<Vec<_>>(), [""; 0]);
}
