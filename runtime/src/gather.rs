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

/// [`gather`] for the result of work on files. If it failed on any rank, all get [`Error::NotWritten`].
pub(crate) fn gather_written<T: Serialize + DeserializeOwned>(comm: &Communicator, own: Result<T>) -> Result<Vec<T>> {
    // After these two, this rank may have missed a collective.
    if let Err(error @ (Error::Comm(_) | Error::Candle(_))) = own {
        return Err(error);
    }
    let all: Vec<Result<T, String>> = gather(comm, &own.map_err(|error| error.to_string()))?;
    all.into_iter().map(|result| result.map_err(|reason| Error::NotWritten { reason })).collect()
}
