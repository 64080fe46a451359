//! A position in the data, small enough to keep in a checkpoint.

use girandole_runtime::Key;

use crate::{Error, Result};

/// Raise it whenever a release gives the same files other tokens or rows.
const READER: u32 = 1;

/// Where training has got to in a [`Dataset`](crate::Dataset). Save it with `to_string`, and read it with `parse`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Cursor {
    /// The seed of each epoch's order, or none for the file's order.
    shuffle: Option<u64>,
    epoch: u64,
    row: usize,
    /// The dataset's rows and [`Identity::sample`], once it has been used on one.
    data: Option<(usize, u64)>,
    /// Its [`Identity::digest`]. The first checkpoints have none.
    digest: Option<u64>,
    /// The [`READER`] that made that hash.
    #[serde(default)]
    reader: u32,
    /// The date that the dataset's chat template wrote into it, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) date: Option<String>,
}

/// What tells a dataset from another.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Identity {
    pub rows: usize,
    /// A hash of the tokens of up to 1,024 rows, spread evenly.
    pub sample: u64,
    /// A hash of all tokens and labels, and of where rows end.
    pub digest: u64,
}

impl Cursor {
    /// The start of the data. With a seed, each epoch has an order of its own.
    pub fn new(shuffle: Option<u64>) -> Self {
        Self { shuffle, epoch: 0, row: 0, data: None, digest: None, reader: READER, date: None }
    }

    /// The passes over the data that are complete.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many rows of the present epoch have been taken.
    pub fn row(&self) -> usize {
        self.row
    }

    /// Ties it to a dataset. It refuses any other than its own, unless an earlier reader made it.
    pub(super) fn attach(&mut self, data: Identity) -> Result<Option<String>> {
        let (rows, sample) = self.data.unwrap_or((data.rows, data.sample));
        let is_same =
            (rows, sample) == (data.rows, data.sample) && self.digest.is_none_or(|digest| digest == data.digest);
        if self.row >= rows || !(is_same || self.reader < READER) {
            return Err(Error::Invalid(match rows == data.rows {
                true => format!("the saved position is in other data: its {rows} rows had other tokens or labels"),
                false => format!("the saved position is in other data, of {rows} rows; this has {}", data.rows),
            }));
        }
        self.row = (self.row as u128 * data.rows as u128 / rows as u128) as usize;
        (self.data, self.digest, self.reader) = (Some((data.rows, data.sample)), Some(data.digest), READER);
        let warning = "the data now gives other tokens than when the checkpoint was saved. Training goes on from the same \
                       share of the epoch";
        Ok((!is_same).then(|| warning.into()))
    }

    /// The next `size` of `rows` rows, or fewer at the end of an epoch.
    pub(super) fn take(&mut self, size: usize, rows: usize) -> Vec<usize> {
        let end = rows.min(self.row.saturating_add(size));
        let order = self.shuffle.map(|seed| Key::new(seed).with_text("shuffle").with(self.epoch));
        let taken = (self.row..end).map(|index| order.map_or(index, |key| permute(key, index, rows))).collect();
        (self.epoch, self.row) = if end == rows { (self.epoch + 1, 0) } else { (self.epoch, end) };
        taken
    }
}

/// Element `index` of a random order of `0..count`, which is never stored: a Feistel network permutes the next power
/// of four, and is applied until it lands in range.
fn permute(key: Key, mut index: usize, count: usize) -> usize {
    let half = (count.next_power_of_two().ilog2().div_ceil(2)).max(1);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..6 {
            (left, right) = (right, left ^ (key.with(round).with(right as u64).bits() as usize & mask));
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}

impl std::str::FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text)
            .map_err(|error| Error::Invalid(format!("{text:?} is not a position in data: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_visits_every_row_once_in_an_order_of_its_own() {
        for rows in [1, 2, 3, 16, 17, 1000] {
            let mut cursor = Cursor::new(Some(3));
            let mut epoch = || (0..usize::div_ceil(rows, 7)).flat_map(|_| cursor.take(7, rows)).collect::<Vec<_>>();
            let (first, mut second) = (epoch(), epoch());
            assert!(rows < 16 || first != second);
            second.sort();
            assert_eq!(second, (0..rows).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_saved_cursor_goes_on_where_it_was_and_only_in_the_same_data() {
        let mut cursor = Cursor::new(Some(3));
        let data = Identity { rows: 10, sample: 0, digest: 0 };
        cursor.attach(data).unwrap();
        cursor.take(4, 10);
        let mut saved: Cursor = cursor.to_string().parse().unwrap();
        for other in [Identity { rows: 11, ..data }, Identity { sample: 1, ..data }, Identity { digest: 1, ..data }] {
            assert!(saved.clone().attach(other).is_err());
        }
        assert_eq!(saved.attach(data).unwrap(), None);
        assert_eq!(saved.take(9, 10), cursor.take(6, 10));
    }
}
