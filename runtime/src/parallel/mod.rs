//! Tensors that several ranks hold, because they are tied or because the pipeline has replicas.

mod broadcast;
mod gradient_sync;
mod mesh;
mod ownership;
pub(crate) mod zero1;

pub(crate) use self::gradient_sync::GradientSync;
pub(crate) use self::mesh::Mesh;
pub(crate) use self::ownership::Ownership;
