//! Whether the disks have room for a run's checkpoints and its export.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bytesize::ByteSize;
use girandole_runtime::Checkpoint;

use super::job::Job;
use super::run_folder::Place;
use crate::flags::export_dtype;

/// A trained weight, and AdamW's two moments, all in f32.
const CHECKPOINT_BYTES: u64 = 12;

/// The device that a path is on or will be, and its free bytes. Some file systems do not tell.
fn disk(path: &Path) -> Option<(u64, u64)> {
    let path = std::path::absolute(path).ok()?;
    let (existing, metadata) = path.ancestors().find_map(|path| Some((path, path.metadata().ok()?)))?;
    let disk = nix::sys::statvfs::statvfs(existing).ok().filter(|disk| disk.blocks() > 0)?;
    #[allow(clippy::unnecessary_cast, reason = "their widths differ between systems")]
    Some((metadata.dev(), (disk.blocks_available() as u64).saturating_mul(disk.fragment_size() as u64)))
}

/// Refuses a run whose results cannot fit. Returns a warning if the saves of a long run would not.
pub fn check(job: &Job) -> Result<Option<String>, String> {
    let (model, flags, places) = (&job.settings.model, job.flags(), &job.places);
    let (all, adapter) = (model.parameter_count() as u64, model.adapter_parameter_count().map(|count| count as u64));
    let exported = adapter.filter(|_| !model.exports_whole()).unwrap_or(all);
    let (checkpoint, export) = (
        CHECKPOINT_BYTES * adapter.unwrap_or(all),
        exported * export_dtype(flags.export_dtype, model).size_in_bytes() as u64,
    );

    let lack = |place: &Place, checkpoints: u64| {
        let (device, free) = disk(&place.path)?;
        let is_here =
            |other: &Option<Place>| other.as_ref().and_then(|own| disk(&own.path)).is_some_and(|own| own.0 == device);
        let parts = [
            (is_here(&places.checkpoints) && checkpoints > 0).then(|| {
                (
                    checkpoints.saturating_mul(checkpoint),
                    format!("{checkpoints} x {} of checkpoints", ByteSize(checkpoint)),
                )
            }),
            is_here(&places.export).then(|| (export, format!("{} of the export", ByteSize(export)))),
        ];
        let (bytes, names): (Vec<u64>, Vec<_>) = parts.into_iter().flatten().unzip();
        (bytes.into_iter().fold(0, u64::saturating_add) > free)
            .then(|| format!("{place} has {} of free space, too little for {}", ByteSize(free), names.join(" and ")))
    };
    let first_lack = |checkpoints| {
        [&places.checkpoints, &places.export].into_iter().flatten().find_map(|place| lack(place, checkpoints))
    };

    // The kept ones, the best, and the one that is being written.
    let there = places.checkpoints.iter().flat_map(|place| Checkpoint::steps(&place.path).unwrap_or_default()).count();
    let steps = job.steps.saturating_sub(job.first_step()).max(u64::from(job.checkpoint.is_none()));
    let most = ((flags.keep + 2).saturating_sub(there).max(1) as u64).min(steps);
    let certain = steps.div_ceil(flags.checkpoint_every.filter(|&every| every > 0).unwrap_or(u64::MAX));
    let advice = "Free some, give another folder, or lower --keep";
    match first_lack(certain.min(most.saturating_sub(1).max(1))) {
        Some(lack) => Err(format!("{lack}. {advice}")),
        None => Ok(first_lack(most).map(|lack| format!("{lack}, which a long run may hold at once. {advice}"))),
    }
}
