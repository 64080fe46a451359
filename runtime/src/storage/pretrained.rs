//! Pretrained weights, loaded strictly.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;
use wildmatch::WildMatch;

use super::TensorFile;
use super::files::list;
use crate::error::{Error, Result, some_of};

/// The tensors of safetensors files, under a model's names. Return it from [`Model::pretrained`](crate::Model::pretrained).
///
/// A pipeline is refused if a layer asks for a tensor that has no value, or if no layer asks for one that is here,
/// unless that is listed. In a pattern, `*` stands for any text.
///
/// ```no_run
/// let weights = girandole_runtime::Pretrained::open("encoder")?
///     .rename(|name| name.trim_start_matches("bert.").into())?
///     .allow_missing(["projection.*"])
///     .allow_unused(["pooler.*", "*.position_ids"]);
/// # Ok::<(), girandole_runtime::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Pretrained {
    /// By the model's names.
    places: BTreeMap<String, Place>,
    may_be_missing: Vec<WildMatch>,
    may_be_unused: Vec<WildMatch>,
}

type Combine = dyn Fn(Vec<Tensor>) -> candle_core::Result<Tensor> + Send + Sync;

/// Where a tensor's value comes from.
#[derive(Clone)]
struct Place {
    /// Each with its name in its file. There is one, unless they are combined.
    parts: Vec<(Arc<TensorFile>, String)>,
    combined: Option<(Vec<usize>, Arc<Combine>)>,
}

impl std::fmt::Debug for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {}", self.parts[0].1, self.parts[0].0.path().display())
    }
}

impl Pretrained {
    /// Reads the header of a safetensors file, or those of all in a folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut files = vec![path.to_path_buf()];
        if path.is_dir() {
            let is_weights = |name: &String| name.ends_with(".safetensors") && !name.starts_with('.');
            files = list(path)?.into_iter().filter(is_weights).map(|name| path.join(name)).collect();
        }
        if files.is_empty() {
            return Err(Error::Invalid(format!("{} has no .safetensors file", path.display())));
        }
        files.sort();
        files.iter().try_fold(Self::default(), |all, file| all.join(TensorFile::open(file)?.into()))
    }

    /// Gives each tensor the name that the model knows it by.
    pub fn rename(self, rename: impl Fn(&str) -> String) -> Result<Self> {
        let mut renamed = Self { places: BTreeMap::new(), ..self };
        self.places.into_iter().try_for_each(|(name, place)| renamed.insert(rename(&name), place))?;
        Ok(renamed)
    }

    /// The tensors and the lists of both.
    pub fn join(mut self, other: Self) -> Result<Self> {
        other.places.into_iter().try_for_each(|(name, place)| self.insert(name, place))?;
        self.may_be_missing.extend(other.may_be_missing);
        self.may_be_unused.extend(other.may_be_unused);
        Ok(self)
    }

    fn insert(&mut self, name: String, place: Place) -> Result<()> {
        let Some(earlier) = self.places.insert(name.clone(), place.clone()) else { return Ok(()) };
        Err(Error::Invalid(format!("both {earlier:?} and {place:?} would be the model's {name}")))
    }

    /// Replaces the tensors `parts` by one of this name and shape, which `make` computes from them whenever it is read.
    pub fn combine(
        mut self,
        (name, shape): (&str, &[usize]),
        parts: &[String],
        make: impl Fn(Vec<Tensor>) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Self> {
        let take = |part: &String| self.places.remove(part).filter(|place| place.combined.is_none())?.parts.pop();
        let Some(parts) = parts.iter().map(take).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty()) else {
            return Err(Error::Invalid(format!("the files lack a part of {name}")));
        };
        self.insert(name.into(), Place { parts, combined: Some((shape.into(), Arc::new(make))) }).map(|()| self)
    }

    /// Lets the tensor `name`, if it is here, be the value of `other` too.
    pub fn alias(mut self, name: &str, other: &str) -> Result<Self> {
        self.places.get(name).cloned().map_or(Ok(()), |place| self.insert(other.into(), place)).map(|()| self)
    }

    /// Leaves out these tensors, as if the files did not have them.
    pub fn without(mut self, patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let patterns = compile(patterns);
        self.places.retain(|name, _| !fits(&patterns, name));
        self
    }

    /// Only these tensors.
    pub fn only(mut self, patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let patterns = compile(patterns);
        self.places.retain(|name, _| fits(&patterns, name));
        self
    }

    /// Lists the model's new tensors, which are drawn from the seed if they are not here.
    pub fn allow_missing(mut self, patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.may_be_missing.extend(compile(patterns));
        self
    }

    /// Lists tensors that the model need not ask for.
    pub fn allow_unused(mut self, patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.may_be_unused.extend(compile(patterns));
        self
    }

    /// The names of its tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// Whether it has this tensor.
    pub fn contains(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    /// A tensor's file, and its name there, unless it is [combined](Self::combine).
    pub fn place(&self, name: &str) -> Option<(&TensorFile, &str)> {
        self.parts(name).next().filter(|_| self.places[name].combined.is_none())
    }

    /// The same for each tensor that it is made of.
    pub fn parts<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a TensorFile, &'a str)> + use<'a> {
        self.places.get(name).into_iter().flat_map(|place| &place.parts).map(|(file, stored)| (&**file, &**stored))
    }

    /// Reads a tensor to the host, if it is here.
    pub fn read(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(place) = self.places.get(name) else { return Ok(None) };
        let mut parts = self.parts(name).map(|(file, stored)| file.read(stored)).collect::<Result<Vec<_>>>()?;
        let Some((shape, make)) = &place.combined else { return Ok(parts.pop()) };
        Ok(Some(make(parts)?.reshape(&shape[..])?))
    }

    /// `drawn` has the names that got no value, and `is_used` tells those that a layer asked for.
    pub(crate) fn check<'a>(&self, drawn: impl Iterator<Item = &'a str>, is_used: impl Fn(&str) -> bool) -> Result<()> {
        let missing: Vec<_> = drawn.filter(|name| !fits(&self.may_be_missing, name)).collect();
        let unused: Vec<_> = self.names().filter(|name| !is_used(name) && !fits(&self.may_be_unused, name)).collect();
        let problems = [("the pretrained weights have no", missing), ("no layer asks for the pretrained", unused)];
        let problems = problems.iter().filter(|(_, names)| !names.is_empty());
        match problems.map(|(problem, names)| format!("{problem} {}", some_of(names))).collect::<Vec<_>>() {
            problems if problems.is_empty() => Ok(()),
            problems => Err(Error::Invalid(format!(
                "{}. Mend the names with Pretrained::rename, or list them with allow_missing and allow_unused",
                problems.join("; and ")
            ))),
        }
    }
}

impl From<TensorFile> for Pretrained {
    fn from(file: TensorFile) -> Self {
        let file = Arc::new(file);
        let place = |name: String| (name.clone(), Place { parts: vec![(file.clone(), name)], combined: None });
        let places = file.names().into_iter().map(place).collect();
        Self { places, ..Self::default() }
    }
}

fn compile(patterns: impl IntoIterator<Item: AsRef<str>>) -> Vec<WildMatch> {
    patterns.into_iter().map(|pattern| WildMatch::new(pattern.as_ref())).collect()
}

fn fits(patterns: &[WildMatch], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}
