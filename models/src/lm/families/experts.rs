//! What the families with experts share.

use girandole_kernels::Router;

use crate::Result;
use crate::lm::config::Config;
use crate::lm::decoder::{Decoder, ExpertsSpec};

/// transformers 4 reads only the first in Qwen's configs, and only the second in the others.
pub(super) const COUNT_KEYS: [&str; 2] = ["num_experts", "num_local_experts"];

/// Gives every block `count` experts, unless the config has another number. Their size is under `size_key`.
pub(super) fn add(
    decoder: &mut Decoder,
    config: &Config,
    count: usize,
    size_key: &str,
    renormalises: bool,
) -> Result<()> {
    let [experts, other] = [COUNT_KEYS, [COUNT_KEYS[1], COUNT_KEYS[0]]].map(|keys| config.size(&keys, count));
    let (experts, chosen) = (experts?, config.size(&["num_experts_per_tok"], 2)?);
    if experts != other? {
        return Err(config.error(format!("{} and {} differ: keep only one", COUNT_KEYS[0], COUNT_KEYS[1])));
    }
    if chosen > experts || experts > usize::from(u16::MAX) {
        return Err(config.error(format!("num_experts_per_tok is {chosen}, and there are {experts} experts: that must be as many or more, up to 65535")));
    }
    let (router, intermediate_size) = (Router { experts, chosen, renormalises }, config.size(&[size_key], 1)?);
    decoder
        .blocks
        .iter_mut()
        .for_each(|block| block.experts = Some(ExpertsSpec { router, intermediate_size, shared_size: None }));
    decoder.balance_loss = config.number("router_aux_loss_coef", 0.001)?;
    Ok(())
}
