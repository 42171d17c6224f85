use serde::{Serialize, Serializer};

use crate::Error;
use crate::tile::Refusal;

/// Why an operation ran on Burn's kernel, or an attention stored its scores. It serialises as its message.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it all")]
pub enum Reason {
    #[error("burn-tile is off")]
    Off,
    #[error("this backend is not one of burn-tile's features")]
    OtherBackend,
    #[error("the device is remote")]
    Remote,
    #[error("the remote device is not attached")]
    NotAttached,
    #[error("an operand is quantized")]
    Quantized,
    #[error("tile kernels do not read this quantized operand: {0}")]
    OtherScheme(&'static str),
    #[error("the operands are integers")]
    Integers,
    #[error("the operands differ in type")]
    MixedTypes,
    #[error("tile kernels take f32, f16 and bf16")]
    OtherFloat,
    #[error("an operand is storage-tiled")]
    StorageTiled,
    #[error("an empty axis has no extreme")]
    EmptyAxis,
    #[error("tile kernels serve no deformable convolution")]
    OtherConvolution,
    #[error("the loss has class weights, or takes probabilities")]
    OtherLoss,
    #[error("tile kernels attend over heads of 1 to 256 features")]
    HeadSize,
    #[error("its queries broadcast, its axes are not an attention's, or its scale or softcap is not a usual number")]
    OtherAttention,
    #[error("autodiff or the program keeps its scores")]
    ScoresKept,
    #[error("its weights are not a plain softmax of its scores")]
    OtherWeights,
    #[error("no plan fits the device's limits")]
    NoPlan,
    #[error("it was timed, and is faster")]
    TimedFaster,
    #[error("the best plan has not had its self-check, and none runs during graph capture")]
    Unchecked,
    #[error("on this kind of device, tile kernels have to win a timing first")]
    Untimed,
    #[error("no tile kernel takes it")]
    NoTileKernel,
    #[error("Burn's fusion search passed it over")]
    PassedOver,
    #[error("a tensor that it needs is missing")]
    MissingTensor,
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The operands or the settings make no problem.
    #[error("{0}")]
    Invalid(String),
    /// That of the report's row for further problems.
    #[error("various reasons")]
    Various,
}

impl From<Error> for Reason {
    fn from(error: Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
