//! Users' models around pretrained weights, and what their checkpoints refuse.

use std::collections::BTreeMap;
use std::path::Path;

use girandole::candle_core::{DType, Device, Module, Result, Tensor, Var, safetensors};
use girandole::candle_nn::{self, VarBuilder};
use girandole::models::{LanguageModel, Lora, nn};
use girandole::{
    Activations, Checkpoint, Context, Error, Layer, Loss, LossKind, Model, Optimizer, Pipeline, PipelineBuilder,
    Pretrained, Role, ScheduleKind, TensorBatch, Update,
};

use crate::support::*;

type OfRows = fn(&Tensor) -> Result<Tensor>;

/// What is done around a language model, and what is handed on.
#[derive(Clone, Copy)]
struct Around<'a> {
    model: &'a LanguageModel,
    is_fused: bool,
    kind: LossKind,
    /// A function of the rows' losses, in the model's loss or in a layer around the head.
    in_loss: OfRows,
    in_layer: Option<f64>,
    has_values: bool,
    has_new_head: bool,
}

fn around(model: &LanguageModel) -> Around<'_> {
    Around {
        model,
        is_fused: true,
        kind: LossKind::PerRow,
        in_loss: |rows| Ok(rows.clone()),
        in_layer: None,
        has_values: true,
        has_new_head: false,
    }
}

struct Scaled(Box<dyn Layer>, f64);

impl Layer for Scaled {
    fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
        self.0.run(input, context)
    }

    fn run_with_loss(&self, input: Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let loss = self.0.run_with_loss(input, labels, context)?;
        Loss::new((loss.sum() * self.1)?, loss.weight())
    }
}

impl Model for Around<'_> {
    fn layer_count(&self) -> usize {
        self.model.layer_count()
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        match (index + 1 == self.layer_count(), self.in_layer) {
            (true, _) if self.has_new_head => Ok(Box::new(nn::linear(32, self.model.vocabulary(), vb.pp("score"))?)),
            (true, Some(factor)) => Ok(Box::new(Scaled(self.model.build_layer(index, vb)?, factor))),
            _ => self.model.build_layer(index, vb),
        }
    }

    fn loss(&self, output: &Activations, labels: &Activations, context: &Context) -> Result<Loss> {
        let rows = match &output[..] {
            [logits] => {
                let is_scored = labels[0].ge(0i64)?.to_dtype(DType::F32)?;
                let own = nn::ops::log_softmax(logits, 2)?.gather(&labels[0].maximum(0i64)?.unsqueeze(2)?, 2)?;
                vec![(own.squeeze(2)? * &is_scored)?.sum(1)?.neg()?, is_scored.sum(1)?]
            }
            rows => rows.to_vec(),
        };
        self.model.loss(&vec![(self.in_loss)(&rows[0])?, rows[1].clone()].into(), labels, context)
    }

    fn loss_kind(&self) -> LossKind {
        self.kind
    }

    fn last_layer_has_loss(&self) -> bool {
        self.is_fused
    }

    fn role(&self, name: &str) -> Role {
        self.model.role(name)
    }

    fn initial_value(&self, name: &str) -> Result<Option<Tensor>> {
        if self.has_values { self.model.initial_value(name) } else { Ok(None) }
    }
}

fn refusal<'m>(model: &'m dyn Model, configure: impl Fn(PipelineBuilder<'m>) -> PipelineBuilder<'m> + Sync) -> String {
    girandole::launch(&threads(2), |comm| Ok(configure(Pipeline::builder(model, comm)).build().map(drop)?))
        .unwrap_err()
        .to_string()
}

#[test]
fn any_function_of_the_fused_heads_losses_has_its_gradient() {
    let functions: [OfRows; 2] = [|rows| rows * 1e-3, |rows| (rows * 0.05)?.sin()? * 30.0];
    for (case, in_loss) in ["llama-tiny", "gpt2-tiny"].into_iter().zip(functions) {
        let (model, batches) = open_case(case, 2);
        let fused = Around { in_loss, ..around(&model) };
        let expected = unsplit(&Around { is_fused: false, ..fused }, &batches);
        for (schedule, recompute) in [(ScheduleKind::OneFOneB, true), (ScheduleKind::Zbv, false)] {
            let found = train(&threads(2), &fused, &batches, |builder| {
                builder.schedule(schedule.clone()).microbatches(vec![2, 1, 4]).recompute(recompute)
            });
            assert_same_training(&found, &expected, case);
        }
    }
}

#[test]
fn a_layer_around_the_head_may_scale_its_loss_and_a_sum_that_is_not_plain_is_refused() {
    let (model, batches) = open_case("llama-tiny", 1);
    let expected = unsplit(&Around { is_fused: false, in_loss: |rows| rows * 3.0, ..around(&model) }, &batches);
    let plain = Around { kind: model.loss_kind(), ..around(&model) };
    assert_same_training(&unsplit(&Around { in_layer: Some(3.0), ..plain }, &batches), &expected, "a layer");
    let error =
        try_train(&threads(1), &Around { in_loss: |rows| rows * 3.0, ..plain }, &batches, |builder| builder).err();
    assert_mentions(&error.unwrap().to_string(), &["must not be LossKind::PlainSum"]);
}

#[test]
fn a_new_head_on_an_adapted_model_trains() {
    let (model, batches) = open_case("llama-lora", 1);
    let run = unsplit(&Around { is_fused: false, has_new_head: true, ..around(&model) }, &batches);
    assert!(values(&run.weights["score.weight"]) != values(&run.start["score.weight"]));
    assert!(run.gradients.keys().all(|name| name.starts_with("score.") || name.contains("lora_")));
    assert_eq!(model.role("policy.model.norm.weight"), Role::Base);
}

#[test]
fn a_wrapper_that_forgets_the_pretrained_weights_is_refused() {
    for case in ["llama-tiny", "llama-lora"] {
        let (model, _) = open_case(case, 0);
        let error = refusal(&Around { has_values: false, ..around(&model) }, |builder| builder);
        assert_mentions(&error, &["would be drawn at random", "Model::pretrained"]);
    }
}

/// A map and a norm under `encoder`, with this role, and then a new head.
struct Ported(Pretrained, Role);

impl Model for Ported {
    fn layer_count(&self) -> usize {
        2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let (map, norm) = match index {
            0 => (nn::linear(4, 4, vb.pp("encoder.map"))?, None),
            _ => (nn::linear(4, 4, vb.pp("head"))?, Some(candle_nn::layer_norm(4, 1e-5, vb.pp("head.norm"))?)),
        };
        layer(move |x, _| Ok(norm.iter().try_fold(map.forward(&x[0])?, |x, norm| norm.forward(&x))?.into()))
    }

    fn loss(&self, output: &Activations, _: &Activations, _: &Context) -> Result<Loss> {
        Loss::new(output[0].sqr()?.sum_all()?, output[0].dim(0)? as f64)
    }

    fn role(&self, _: &str) -> Role {
        self.1
    }

    fn pretrained(&self) -> Option<&Pretrained> {
        Some(&self.0)
    }
}

fn stored_encoder(folder: &Path) -> Pretrained {
    let tensors =
        [("bert.map.weight", noise(&[4, 4], 1)), ("bert.map.bias", noise(&[4], 2)), ("pooler.bias", noise(&[4], 3))];
    safetensors::save(&tensors.into(), folder.join("model.safetensors")).unwrap();
    Pretrained::open(folder).unwrap()
}

#[test]
fn missing_and_unused_pretrained_weights_are_refused_unless_listed() {
    let folder = tempfile::tempdir().unwrap();
    let stored = stored_encoder(folder.path());
    let refused = |weights: Pretrained, role| refusal(&Ported(weights, role), |builder| builder);
    let wrong_prefix = refused(stored.clone().allow_missing(["head.*"]).allow_unused(["pooler.*"]), Role::Trainable);
    assert_mentions(
        &wrong_prefix,
        &["have no encoder.map.bias, encoder.map.weight;", "pretrained bert.map.bias, bert.map.weight."],
    );

    let renamed = stored.rename(|name| name.replace("bert.", "encoder.")).unwrap();
    assert_mentions(
        &refused(renamed.clone().allow_missing(["head.*"]), Role::Trainable),
        &["no layer asks for the pretrained pooler.bias"],
    );
    assert_mentions(&refused(renamed.clone().allow_unused(["pooler.*"]), Role::Trainable), &["have no head.bias"]);
    let listed = renamed.allow_missing(["head.*"]).allow_unused(["pooler.*"]);
    assert_mentions(&refused(listed.clone(), Role::Base), &["head.weight has Role::Base", "no value"]);
    assert!(listed.clone().rename(|_| "one".into()).is_err());

    let model = Ported(listed, Role::Trainable);
    let weights =
        girandole::launch(&threads(2), |comm| Ok(Pipeline::builder(&model, comm).build()?.weights()?)).unwrap();
    assert_eq!(values(&weights[0]["encoder.map.bias"]), values(&noise(&[4], 2)));
}

#[test]
fn optional_weights_behind_a_cut_graph_are_an_error_and_not_a_step() {
    let model = Ported(Pretrained::default().allow_missing(["*"]), Role::Optional);
    let batches = [TensorBatch::new(noise(&[4, 4], 1), Vec::new()).unwrap()];
    let error = try_train(&threads(2), &model, &batches, |builder| builder).err().unwrap();
    assert_mentions(&error.to_string(), &["no gradient reached head.bias", "mends no cut graph"]);
}

/// It has no state, so nothing but its name tells its checkpoints from AdamW's.
struct Descent;

impl Optimizer for Descent {
    fn step(&mut self, updates: &[Update]) -> Result<()> {
        updates.iter().try_for_each(|own| {
            own.weight.set(&own.weight.sub(&(own.gradient.as_ref().unwrap() * (0.1 * own.scale))?)?)
        })
    }

    fn set_learning_rate(&mut self, _: f64) {}

    fn state(&self, _: &str) -> Result<BTreeMap<String, Tensor>> {
        Ok(BTreeMap::new())
    }

    fn restore(&mut self, _: &str, _: &Var, _: BTreeMap<String, Tensor>) -> Result<()> {
        Ok(())
    }
}

/// After one step, saved with no notes.
fn checkpoint_of(model: &dyn Model, folder: &Path) -> Checkpoint {
    let (_, batches) = open_case("llama-tiny", 1);
    let job = girandole::launch(&threads(2), |comm| {
        let mut pipeline = Pipeline::builder(model, comm).build()?;
        pipeline.train_step(&batches[0])?;
        Ok(pipeline.save(folder, &[])?)
    });
    job.unwrap();
    Checkpoint::newest(folder).unwrap().unwrap()
}

fn adapted(alpha: f64) -> LanguageModel {
    LanguageModel::open(reference("llama-tiny")).unwrap().lora(Lora::new(2).alpha(alpha)).unwrap()
}

#[test]
fn a_resume_with_another_optimizer_alpha_or_rope_theta_is_refused() {
    let (folder, model) = (tempfile::tempdir().unwrap(), adapted(4.0));
    let checkpoint = checkpoint_of(&around(&model), &folder.path().join("run"));
    let refused = |model: &LanguageModel, is_descent: bool| {
        let errors = girandole::launch(&threads(2), |comm| {
            let wrapper = around(model);
            let builder = Pipeline::builder(&wrapper, comm).resume(&checkpoint);
            Ok(if is_descent { builder.optimizer(Descent) } else { builder }.build().err())
        });
        errors
            .unwrap()
            .remove(1)
            .inspect(|error| assert!(matches!(error, Error::Foreign { .. })))
            .map(|error| error.to_string())
    };
    assert_eq!(refused(&adapted(4.0).adapter_dropout(0.1).unwrap(), false), None);
    assert_mentions(&refused(&model, true).unwrap(), &["its optimizer is AdamW, not Descent"]);
    assert_mentions(&refused(&adapted(8.0), false).unwrap(), &["its adapter_scale is 2, not 4"]);

    let other = folder.path().join("other");
    copy_folder(&reference("llama-tiny"), &other);
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(other.join("config.json")).unwrap()).unwrap();
    config["rope_parameters"]["rope_theta"] = 777.into();
    std::fs::write(other.join("config.json"), config.to_string()).unwrap();
    let other = LanguageModel::open(other).unwrap().lora(Lora::new(2).alpha(4.0)).unwrap();
    assert_mentions(&refused(&other, false).unwrap(), &["rotary_frequency"]);
}

#[test]
fn an_adapter_that_a_program_saved_is_exported_and_merges_when_frozen() {
    let (folder, base) = (tempfile::tempdir().unwrap(), || LanguageModel::open(reference("llama-tiny")).unwrap());
    let checkpoint = checkpoint_of(&adapted(4.0), &folder.path().join("run"));
    let [adapter, merged, frozen] = ["adapter", "merged", "frozen"].map(|name| folder.path().join(name));
    base().adapter_of(&checkpoint).unwrap().export_checkpoint(&checkpoint, &adapter).unwrap();
    adapted(4.0).merge_on_export().unwrap().export_checkpoint(&checkpoint, &merged).unwrap();

    let model = base().adapter(adapter).unwrap().merge_on_export().unwrap().frozen();
    girandole::launch(&threads(1), |comm| Ok(model.export(&mut Pipeline::builder(&model, comm).build()?, &frozen)?))
        .unwrap();
    let read =
        |folder: &Path| Tensors::from_iter(safetensors::load(folder.join("model.safetensors"), &Device::Cpu).unwrap());
    assert_tensors_near(&read(&frozen), &read(&merged), 0.0, "the merged weights");
    let name = "model.layers.0.mlp.up_proj.weight";
    assert!(values(&read(&frozen)[name]) != values(&base().initial_value(name).unwrap().unwrap()));
}
