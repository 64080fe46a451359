//! candle's gradients, as `docs/candle.md` lists them, and those of their replacements.

use std::collections::{BTreeMap, BTreeSet};

use girandole::candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use girandole::candle_nn::{self, Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, VarBuilder};
use girandole::models::nn::{self, ops};
use girandole::{ScheduleKind, Standalone, TensorBatch};

use crate::candle_cases::{Fault, Form, cases};
use crate::candle_operations::{assert_replacements_are_right, operation};
use crate::support::*;

const CPU: &Device = &Device::Cpu;

/// For each name, the table's three columns of verdicts, and whether there is a replacement.
type Table = BTreeMap<String, ([String; 3], bool)>;

fn table_of_candle() -> Table {
    let mut faults: BTreeMap<String, [BTreeSet<(u8, &str)>; 3]> = BTreeMap::new();
    for case in cases() {
        let (candle, found) = (operation(&case.name).0, faults.entry(case.name.clone()).or_default());
        let columns = [
            vec![
                (DType::F32, Form::Plain),
                (DType::F64, Form::Plain),
                (DType::F32, Form::UsedBefore),
                (DType::F32, Form::UsedAfter),
            ],
            vec![(DType::F32, Form::FirstIsView)],
            vec![(DType::BF16, Form::Plain)],
        ];
        for (column, trials) in found.iter_mut().zip(columns) {
            // The first fault counts. An input that is cut off and also used elsewhere would only look wrong.
            let fault = trials.into_iter().find_map(|(dtype, form)| case.fault(candle, form, dtype, CPU));
            println!("{} {:?} {:?}: {fault:?}", case.name, case.shapes, case.settings);
            column.extend(fault.map(|fault| match fault {
                Fault::Wrong(_) => (0, "wrong"),
                Fault::Cut => (1, "cut"),
                Fault::Error(_) => (2, "error"),
            }));
        }
    }
    let verdict = |faults: BTreeSet<(u8, &str)>| match faults.iter().map(|fault| fault.1).collect::<Vec<_>>() {
        words if words.is_empty() => "right".into(),
        words => words.join(", "),
    };
    faults
        .into_iter()
        .map(|(name, columns)| (name.clone(), (columns.map(verdict), operation(&name).1.is_some())))
        .collect()
}

/// From the manual's tables of five columns. Those above "No replacement" have one.
fn table_of_manual() -> Table {
    let (mut table, mut is_replaced) = (Table::new(), true);
    for line in include_str!("../../docs/candle.md").lines() {
        is_replaced &= line != "## No replacement";
        if let ["", names, a, b, c, _, ""] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
            for name in names.split('`').skip(1).step_by(2) {
                assert!(
                    table.insert(name.into(), ([a, b, c].map(String::from), is_replaced)).is_none(),
                    "{name} twice"
                );
            }
        }
    }
    table
}

#[test]
fn the_manuals_table_says_what_candle_does() {
    let (found, listed) = (table_of_candle(), table_of_manual());
    let names: BTreeSet<_> = found.keys().chain(listed.keys()).collect();
    let changed = names.into_iter().filter(|name| found.get(*name) != listed.get(*name));
    let changed =
        changed.map(|name| format!("{name} is {:?}, but listed as {:?}\n", found.get(name), listed.get(name)));
    let changed: String = changed.collect();
    assert!(changed.is_empty(), "docs/candle.md is out of date:\n{changed}");
}

#[test]
fn the_replacements_give_pytorchs_gradients() {
    let forms = [Form::Plain, Form::UsedBefore, Form::UsedAfter, Form::FirstIsView, Form::AllAreViews];
    assert_replacements_are_right(CPU, &[DType::F64, DType::F32, DType::BF16], &forms);
}

fn gradient(input: &Tensor, of: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<f64>> {
    let input = Var::from_tensor(input)?;
    Ok(values(of(&input)?.sum_all()?.backward()?.get(&input).unwrap()))
}

#[test]
fn a_pools_gradient_goes_whole_to_the_first_maximum_and_a_nan_is_kept() -> Result<()> {
    let image = |values: [f32; 4]| Tensor::from_slice(&values, (1, 1, 2, 2), CPU);
    assert_eq!(gradient(&image([1.0, 4.0, 2.0, 3.0])?, |x| x.max_pool2d(2))?, [0.0, 0.25, 0.0, 0.0]);
    assert_eq!(gradient(&image([1.0, 4.0, 2.0, 3.0])?, |x| ops::max_pool2d(x, 2))?, [0.0, 1.0, 0.0, 0.0]);
    assert_eq!(gradient(&image([1.0, 4.0, 4.0, 4.0])?, |x| ops::max_pool2d(x, 2))?, [0.0, 1.0, 0.0, 0.0]);
    assert!(values(&ops::max_pool2d(&image([9.0, 1.0, f32::NAN, 2.0])?, 2)?)[0].is_nan());
    assert_eq!(values(&ops::max_pool2d(&image([f32::NEG_INFINITY; 4])?, 2)?), [f64::NEG_INFINITY]);
    Ok(())
}

#[test]
fn candles_slope_at_a_kink_is_not_pytorchs_zero() -> Result<()> {
    let zero = Tensor::new(&[0f32], CPU)?;
    assert_eq!([gradient(&zero, Tensor::relu)?, gradient(&zero, Tensor::abs)?], [[1.0]; 2]);
    Ok(())
}

#[test]
fn a_bias_on_4096_rows_in_bf16_gets_its_whole_gradient() -> Result<()> {
    let (rows, bias) = (Tensor::zeros((4096, 1), DType::BF16, CPU)?, Tensor::zeros(1, DType::BF16, CPU)?);
    let scaled = |sum: Result<Tensor>| sum?.to_dtype(DType::F32)? / 16384.0;
    assert_eq!(gradient(&bias, |bias| scaled(rows.broadcast_add(bias)))?, [0.015625]);
    assert_eq!(gradient(&bias, |bias| scaled(ops::broadcast_add(&rows, bias)))?, [0.25]);
    Ok(())
}

#[test]
fn a_pipeline_of_our_conv1d_does_not_depend_on_its_microbatches_but_one_of_candles_does() {
    let same = Conv1dConfig { padding: 1, ..Default::default() };
    let batches = [TensorBatch::new(noise(&[6, 2, 7], 1), noise(&[6, 2, 7], 2)).unwrap()];
    let ours = toy(4, |index, vb| Ok(Box::new(nn::conv1d(2, 2, 3, same, vb.pp(index))?)));
    let candles = toy(4, |index, vb| Ok(Box::new(candle_nn::conv1d(2, 2, 3, same, vb.pp(index))?)));
    let split =
        train(&threads(2), &ours, &batches, |builder| builder.schedule(ScheduleKind::Zbv).microbatches(vec![3, 1, 2]));
    assert_same_training(&split, &unsplit(&ours, &batches), "ours");
    // candle's is right on a single row, and starts from the same weights.
    assert_same_training(
        &train(&threads(2), &candles, &batches, |builder| builder.microbatches(6)),
        &split,
        "single rows",
    );
    assert!((unsplit(&candles, &batches).reports[0].grad_norm / split.reports[0].grad_norm - 1.0).abs() > 0.05);
}

/// Such a batch's windows are made in several runs of rows.
#[test]
fn a_large_convolution_gives_each_row_what_it_gets_alone() -> Result<()> {
    let mut alone = Standalone::new(DType::F32, CPU)?;
    let conv =
        alone.build(|vb| nn::conv2d(6, 4, 5, Conv2dConfig { padding: 2, groups: 2, ..Default::default() }, vb))?;
    let (images, weight) = (Var::from_tensor(&noise(&[7, 6, 24, 24], 1))?, alone.weight("weight")?);
    let [together, apart] = [1, 7].map(|parts| -> Result<Tensors> {
        let outputs = images.chunk(parts, 0)?.iter().map(|rows| conv.forward(rows)).collect::<Result<Vec<_>>>()?;
        let output = Tensor::cat(&outputs, 0)?;
        let found = alone.backward(&output.sqr()?.sum_all()?)?;
        let named = [("output", Some(&output)), ("images", found.get(&images)), ("weight", found.get(&weight))];
        Ok(named.into_iter().map(|(name, tensor)| (name.into(), tensor.unwrap().clone())).collect())
    });
    assert_tensors_near(&together?, &apart?, 1e-5, "in runs");
    Ok(())
}

/// As an expert does that gets no token.
#[test]
fn the_replacements_take_no_rows_at_all() -> Result<()> {
    let mut alone = Standalone::new(DType::F32, CPU)?;
    let layers = alone.build(|vb| {
        let layers = candle_nn::seq().add(nn::conv2d(2, 4, 3, Default::default(), vb.pp("conv"))?);
        let layers = layers.add(nn::group_norm(2, 4, 1e-5, vb.pp("group"))?).add_fn(|x| ops::max_pool2d(x, 2));
        let layers = layers.add_fn(|x| ops::upsample_bilinear2d(x, 3, 3, false)).add(nn::linear(3, 5, vb.pp("map"))?);
        Ok(layers.add(nn::layer_norm(5, 1e-5, vb.pp("norm"))?))
    })?;
    let output = layers.forward(&noise(&[0, 2, 6, 6], 1))?;
    assert_eq!(output.dims(), [0, 4, 3, 5]);
    let found = alone.backward(&output.sum_all()?)?;
    assert_eq!(values(found.get(&alone.weight("conv.weight")?).unwrap()), [0.0; 72]);
    Ok(())
}

#[test]
fn the_replacements_refuse_what_does_not_fit_and_say_why() {
    let vb = || VarBuilder::zeros(DType::F32, CPU);
    let conv = |config: Conv1dConfig, dims: &[usize]| nn::conv1d(4, 2, 3, config, vb())?.forward(&noise(dims, 1));
    let (plain, image) = (Conv1dConfig::default(), noise(&[1, 2, 3, 3], 1));
    let too_padded = ConvTranspose1dConfig { padding: 4, ..Default::default() };
    let refusals = [
        (conv(Conv1dConfig { groups: 0, ..plain }, &[1, 4, 5]), "0 groups do not divide"),
        (conv(Conv1dConfig { groups: 4, ..plain }, &[1, 4, 5]), "4 groups do not divide"),
        (conv(Conv1dConfig { stride: 0, ..plain }, &[1, 4, 5]), "stride: 0"),
        (conv(Conv1dConfig { padding: usize::MAX, ..plain }, &[1, 4, 5]), "its padding below"),
        (conv(Conv1dConfig { dilation: 3, ..plain }, &[1, 4, 5]), "spans 7 does not fit 5"),
        (conv(plain, &[1, 3, 5]), "[rows, 4, length], but got F32 of [1, 3, 5]"),
        (conv(plain, &[4, 5]), "but got F32 of [4, 5]"),
        (nn::conv_transpose1d(1, 1, 3, too_padded, vb()).and_then(|up| up.forward(&noise(&[1, 1, 2], 1))), "no output"),
        (ops::max_pool2d(&image, 4), "does not fit 3"),
        (ops::avg_pool2d(&image, 0), "size: 0"),
        (ops::upsample_nearest2d(&image, 0, 2), "cannot be resized"),
        (ops::upsample_bilinear2d(&image, usize::MAX, 2, true), "cannot be resized"),
        (ops::upsample_bilinear2d_with_scale(&image, f64::NAN, 2.0, false), "cannot be resized"),
        (ops::unfold(&image, 2, 2, 0), "stride: 0"),
        (nn::linear(2, 2, vb()).and_then(|map| map.forward(&image)), "width 2, but got F32 of [1, 2, 3, 3]"),
        (nn::layer_norm(1, 1e-5, vb()).and_then(|norm| norm.forward(&image)), "width 3"),
        (nn::group_norm(0, 2, 1e-5, vb()).and_then(|norm| norm.forward(&image)), "0 groups"),
        (nn::batch_norm(2, 1e-5, vb()).and_then(|norm| norm.forward_t(&noise(&[1, 2], 1), true)), "two or more"),
        (nn::rotary_emb::rope(&image, &noise(&[3, 1], 1), &noise(&[3, 1], 1)), "do not fit"),
    ];
    for (result, reason) in refusals {
        assert_mentions(&result.unwrap_err().to_string(), &[reason]);
    }
}
