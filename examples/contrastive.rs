//! Fine-tunes a pretrained BERT encoder on pairs of texts, with a contrastive loss over the whole batch.
//!
//! `cargo run --release --example contrastive -- [MODEL] [PAIRS] [STEPS] [EXPORT]`. `MODEL` is a folder, such as that
//! of all-MiniLM-L6-v2, and each line of `PAIRS` has a query, a tab and its answer. By default both are tiny ones.

use std::ops::Range;
use std::path::Path;

use girandole::candle_core::{D, DType, Device, Module, Result, Tensor};
use girandole::candle_nn::{VarBuilder, loss};
use girandole::models::layers::Dropout;
use girandole::models::{Tokenizer, nn};
use girandole::{
    Activations, AdamW, Batch, Context, LaunchOptions, Layer, Loss, LossKind, Model, Pipeline, Pretrained,
};
use serde_json::Value;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Its layers are the embeddings, each block, and the mean over a text's tokens. They pass on the padding's mask.
pub struct Encoder {
    /// Its `config.json`.
    pub config: Value,
    weights: Pretrained,
}

impl Encoder {
    /// Every weight must be in the folder, which may also hold heads that go unused.
    pub fn open(folder: &Path) -> std::result::Result<Self, Failure> {
        let weights = Pretrained::open(folder)?.rename(|name| name.trim_start_matches("bert.").into())?;
        let config: Value = serde_json::from_str(&std::fs::read_to_string(folder.join("config.json"))?)?;
        if config["model_type"] != "bert" || config["hidden_act"] != "gelu" {
            return Err("this example takes a BERT with GELU".into());
        }
        Ok(Self { config, weights: weights.allow_unused(["pooler.*", "cls.*", "embeddings.position_ids"]) })
    }

    fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap_or(0) as usize
    }

    fn dropout(&self, key: &str, name: &str) -> Result<Dropout> {
        Dropout::new(self.config[key].as_f64().unwrap_or(0.0), name)
    }

    fn norm(&self, vb: &VarBuilder) -> Result<nn::LayerNorm> {
        let epsilon = self.config["layer_norm_eps"].as_f64().unwrap_or(1e-12);
        nn::layer_norm(self.size("hidden_size"), epsilon, vb.pp("LayerNorm"))
    }

    fn embeddings(&self, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let table = |rows, name| nn::embedding(self.size(rows), self.size("hidden_size"), vb.pp(name));
        let (words, types) =
            (table("vocab_size", "word_embeddings")?, table("type_vocab_size", "token_type_embeddings")?);
        let positions = table("max_position_embeddings", "position_embeddings")?;
        let (norm, dropout) = (self.norm(&vb)?, self.dropout("hidden_dropout_prob", "embeddings")?);
        layer(move |ids, mask, context| {
            let places = Tensor::arange(0, ids.dim(1)? as u32, ids.device())?;
            let fixed = (positions.forward(&places)? + types.forward(&places.zeros_like()?)?)?;
            let x = norm.forward(&nn::ops::broadcast_add(&words.forward(ids)?, &fixed)?)?;
            Ok(vec![dropped(&dropout, x, context)?, mask.clone()])
        })
    }

    fn block(&self, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        let [width, inner, heads] =
            ["hidden_size", "intermediate_size", "num_attention_heads"].map(|key| self.size(key));
        let map = |inputs, outputs, name: &str| nn::linear(inputs, outputs, vb.pp(name));
        let own = |name| map(width, width, &format!("attention.self.{name}"));
        let (query, key, value, mix) =
            (own("query")?, own("key")?, own("value")?, map(width, width, "attention.output.dense")?);
        let (up, down) = (map(width, inner, "intermediate.dense")?, map(inner, width, "output.dense")?);
        let norms = [self.norm(&vb.pp("attention.output"))?, self.norm(&vb.pp("output"))?];
        let of_scores = self.dropout("attention_probs_dropout_prob", "scores")?;
        let of_branches =
            [self.dropout("hidden_dropout_prob", "attention")?, self.dropout("hidden_dropout_prob", "output")?];
        layer(move |x, mask, context| {
            let (rows, length, _) = x.dims3()?;
            let split =
                |map: &nn::Linear| map.forward(x)?.reshape((rows, length, heads, ()))?.transpose(1, 2)?.contiguous();
            let scores = (split(&query)?.matmul(&split(&key)?.t()?)? / ((width / heads) as f64).sqrt())?;
            let hidden = mask.to_dtype(x.dtype())?.affine(1e4, -1e4)?.reshape((rows, 1, 1, length))?;
            let shares = dropped(&of_scores, nn::ops::softmax_last_dim(&scores.broadcast_add(&hidden)?)?, context)?;
            let mixed = mix.forward(&shares.matmul(&split(&value)?)?.transpose(1, 2)?.reshape(x.shape())?)?;
            let x = norms[0].forward(&(dropped(&of_branches[0], mixed, context)? + x)?)?;
            let fed = down.forward(&up.forward(&x)?.gelu_erf()?)?;
            Ok(vec![norms[1].forward(&(dropped(&of_branches[1], fed, context)? + x)?)?, mask.clone()])
        })
    }
}

impl Model for Encoder {
    fn layer_count(&self) -> usize {
        self.size("num_hidden_layers") + 2
    }

    fn build_layer(&self, index: usize, vb: VarBuilder) -> Result<Box<dyn Layer>> {
        match index {
            0 => self.embeddings(vb.pp("embeddings")),
            _ if index + 1 < self.layer_count() => self.block(vb.pp("encoder.layer").pp(index - 1)),
            _ => layer(|x, mask, _| {
                let sum = x.to_dtype(DType::F32)?.broadcast_mul(&mask.to_dtype(DType::F32)?.unsqueeze(2)?)?.sum(1)?;
                Ok(vec![sum.broadcast_div(&sum.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?)?])
            }),
        }
    }

    fn pretrained(&self) -> Option<&Pretrained> {
        Some(&self.weights)
    }

    /// Each query must find its own answer among all those of the batch.
    fn loss(&self, output: &Activations, _: &Activations, context: &Context) -> Result<Loss> {
        let vectors = output.single()?;
        let pairs = vectors.dim(0)? / 2;
        let [queries, answers] = [0, pairs].map(|start| vectors.narrow(0, start, pairs));
        let (logits, own) =
            ((queries?.matmul(&answers?.t()?)? * 20.0)?, Tensor::arange(0, pairs as u32, vectors.device())?);
        context.add_metric("accuracy", &logits.argmax(1)?.eq(&own)?, pairs as f64)?;
        Loss::new((loss::cross_entropy(&logits, &own)? * pairs as f64)?, pairs as f64)
    }

    fn loss_kind(&self) -> LossKind {
        LossKind::WholeBatch
    }
}

/// A layer from a function of its input and the mask.
fn layer(run: impl Fn(&Tensor, &Tensor, &Context) -> Result<Vec<Tensor>> + 'static) -> Result<Box<dyn Layer>> {
    struct Function<F>(F);

    impl<F: Fn(&Tensor, &Tensor, &Context) -> Result<Vec<Tensor>>> Layer for Function<F> {
        fn run(&self, input: Activations, context: &Context) -> Result<Activations> {
            Ok(self.0(&input[0], &input[1], context)?.into())
        }
    }

    Ok(Box::new(Function(run)))
}

fn dropped(dropout: &Dropout, x: Tensor, context: &Context) -> Result<Tensor> {
    Ok(dropout.run(x.into(), context)?[0].clone())
}

/// The tokens of all queries, and then those of their answers. Each microbatch is padded to its own longest row.
pub struct Texts(Vec<Vec<u32>>);

impl Texts {
    /// Batches of up to 32 pairs. A model with no `tokenizer.json` takes bytes.
    pub fn read(path: &Path, folder: &Path, encoder: &Encoder) -> std::result::Result<Vec<Self>, Failure> {
        let file = folder.join("tokenizer.json");
        let tokenizer = if file.exists() { Tokenizer::open(file)? } else { Tokenizer::bytes() };
        let tokens = |text: &str| {
            tokenizer.encode(text).map(|all| all.into_iter().take(encoder.size("max_position_embeddings")).collect())
        };
        let text = std::fs::read_to_string(path)?;
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
        let pairs: Vec<_> =
            lines.map(|line| line.trim().split_once('\t')).collect::<Option<_>>().ok_or("a line is no pair")?;
        let batch = |pairs: &[(&str, &str)]| {
            let texts = pairs.iter().map(|pair| pair.0).chain(pairs.iter().map(|pair| pair.1));
            Ok(Self(texts.map(&tokens).collect::<std::result::Result<_, _>>()?))
        };
        pairs.chunks(32).map(batch).collect()
    }
}

impl Batch for Texts {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn inputs(&self, rows: Range<usize>) -> Result<Activations> {
        let (rows, device) = (&self.0[rows], &Device::Cpu);
        let length = rows.iter().map(Vec::len).max().unwrap_or(0);
        let cells = || rows.iter().flat_map(|row| (0..length).map(|at| row.get(at).copied()));
        let ids = Tensor::from_iter(cells().map(|id| id.unwrap_or(0)), device)?;
        let mask = Tensor::from_iter(cells().map(|id| u8::from(id.is_some())), device)?;
        [ids, mask].iter().map(|all| all.reshape((rows.len(), length))).collect()
    }

    fn labels(&self, _: Range<usize>) -> Result<Activations> {
        Ok(Activations::default())
    }
}

fn main() -> std::result::Result<(), Failure> {
    let argument = |index, default: &str| std::env::args().nth(index).unwrap_or(default.into());
    let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gradients/encoder");
    let (folder, pairs, steps) =
        (argument(1, tiny), argument(2, &format!("{tiny}/pairs.tsv")), argument(3, "60").parse()?);
    let encoder = Encoder::open(folder.as_ref())?;
    let batches = Texts::read(pairs.as_ref(), folder.as_ref(), &encoder)?;

    girandole::launch(&LaunchOptions::new(2), |comm| {
        let optimizer = AdamW::new(if folder == tiny { 1e-3 } else { 2e-5 });
        let mut pipeline = Pipeline::builder(&encoder, comm).optimizer(optimizer).microbatches(4).clip(1.0).build()?;
        for batch in batches.iter().cycle().take(steps) {
            let report = pipeline.train_step(batch)?;
            if pipeline.comm().rank() == 0 && (report.step == 1 || report.step % 10 == 0) {
                println!("step {:3}  loss {:.4}  {}", report.step, report.loss, report.metrics);
            }
        }
        Ok(std::env::args().nth(4).map_or(Ok(()), |folder| pipeline.export(folder))?)
    })?;
    Ok(())
}
