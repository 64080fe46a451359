//! Small values that ranks tell each other, host to host.

use girandole_comm::Communicator;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Every rank's `value`, in rank order.
pub(crate) fn gather<T: DeserializeOwned>(comm: &Communicator, value: &impl Serialize) -> Result<Vec<T>> {
    let garbled = |error| Error::Invalid(format!("the ranks are not making the same calls: {error}"));
    let all = comm.all_gather_bytes(&serde_json::to_vec(value).map_err(garbled)?)?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
}
