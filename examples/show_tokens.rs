//! Prints the rows that a model would be trained on: `show_tokens MODEL DATA...`. Each is a line of JSON with its
//! `inputs`, and the `labels` that they are to predict.

use std::io::Write;

use girandole::Batch;
use girandole::candle_core::DType;
use girandole::models::{DataOptions, Dataset, LanguageModel};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, data @ ..] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and data files".into());
    };
    let data = Dataset::open_all(data, &LanguageModel::open(model)?, &DataOptions::new())?;
    let mut output = std::io::stdout().lock();
    for batch in data.batches(1) {
        let batch = batch?;
        for row in 0..batch.rows() {
            let [inputs, labels] = [batch.inputs(row..row + 1)?, batch.labels(row..row + 1)?]
                .map(|values| values.single()?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>());
            writeln!(output, "{}", serde_json::json!({ "inputs": inputs?, "labels": labels? }))?;
        }
    }
    Ok(())
}
