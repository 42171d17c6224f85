//! Every operation in Burn's IR. The matches are exhaustive, so a new one fails to compile until it is listed here, and the
//! test then fails until a consumer records it.

use burn_ir::{
    BaseOperationIr, BoolOperationIr, FloatOperationIr, IntOperationIr, ModuleOperationIr, NumericOperationIr,
    OperationIr,
};

/// The operations after `but` read no tensor, or Burn's queue never records them.
macro_rules! operations {
    ($($function:ident: $kind:ident [$($reading:ident)*] but [$($other:ident)*];)+) => {
        $(fn $function(operation: &$kind) -> &'static str {
            match operation {
                $($kind::$reading(_) => concat!(stringify!($function), " ", stringify!($reading)),)*
                $($kind::$other(_) => UNEXPECTED,)*
            }
        })+

        /// The names of those that a consumer must record.
        pub const READERS: &[&str] = &["custom", $($(concat!(stringify!($function), " ", stringify!($reading)),)*)+];
    };
}

/// The name of one that reads a tensor, though it is listed as never recorded.
const UNEXPECTED: &str = "unexpected";

operations! {
    base: BaseOperationIr [
        Reshape SwapDims Permute Flip Expand Unfold Slice SliceAssign Select SelectAssign MaskWhere MaskFill
        Gather Scatter ScatterNd GatherNd Equal EqualElem RepeatDim Cat Cast All Any AllDim AnyDim
    ] but [
        Empty Ones Zeros NotEqual NotEqualElem
    ];
    numeric: NumericOperationIr [
        Add AddScalar Sub SubScalar Div DivScalar Rem RemScalar Mul MulScalar Abs MeanDim Mean Sum SumDim
        SumDims Prod ProdDim Greater GreaterElem GreaterEqual GreaterEqualElem Lower LowerElem LowerEqual
        LowerEqualElem ArgMax ArgTopK TopK TopKWithIndices ArgMin Max MaxDimWithIndices MinDimWithIndices
        Min MaxDim MinDim MaxAbs MaxAbsDim Clamp Powi PowiScalar CumSum CumProd CumMin CumMax Pad
    ] but [
        Full IntRandom Neg Sign ClampMin ClampMax Sort SortWithIndices ArgSort
    ];
    float: FloatOperationIr [
        Exp Log Log1p Erf PowfScalar Sqrt Cos Cosh Sin Sinh Tan Tanh ArcCos ArcCosh ArcSin ArcSinh ArcTan
        ArcTanh ArcTan2 Round Floor Ceil Trunc IntoInt Matmul Cross Recip IsNan IsInf Quantize Dequantize
        GridSample2d Powf Hypot
    ] but [
        Random
    ];
    int: IntOperationIr [
        IntoFloat BitwiseAnd BitwiseAndScalar BitwiseOr BitwiseOrScalar BitwiseXor BitwiseXorScalar
        BitwiseNot BitwiseLeftShift BitwiseLeftShiftScalar BitwiseRightShift BitwiseRightShiftScalar
    ] but [
        Matmul
    ];
    bool: BoolOperationIr [
        IntoFloat IntoInt Not And Or
    ] but [
        Xor
    ];
    module: ModuleOperationIr [
        Conv1d Conv1dXBackward Conv1dWeightBackward Conv1dBiasBackward Conv2d Conv2dXBackward
        Conv2dWeightBackward Conv2dBiasBackward Conv3d Conv3dXBackward Conv3dWeightBackward
        Conv3dBiasBackward DeformableConv2d DeformableConv2dBackward ConvTranspose1d ConvTranspose2d
        ConvTranspose3d AvgPool1d AvgPool2d AvgPool1dBackward AvgPool2dBackward AdaptiveAvgPool1d
        AdaptiveAvgPool2d AdaptiveAvgPool1dBackward AdaptiveAvgPool2dBackward AdaptiveAvgPool3d
        AdaptiveAvgPool3dBackward MaxPool1d MaxPool1dWithIndices MaxPool1dWithIndicesBackward MaxPool2d
        MaxPool2dWithIndices MaxPool2dWithIndicesBackward Interpolate InterpolateBackward Attention CtcLoss
        CtcLossBackward
    ] but [
        BatchNorm Embedding EmbeddingBackward Linear LinearXBackward LinearWeightBackward LinearBiasBackward
        LayerNorm Unfold4d ConvTranspose1dWeightBackward ConvTranspose1dBiasBackward
        ConvTranspose2dWeightBackward ConvTranspose2dBiasBackward ConvTranspose3dWeightBackward
        ConvTranspose3dBiasBackward
    ];
}

/// `None` if it reads no element.
pub fn name(operation: &OperationIr) -> Option<&'static str> {
    operation.inputs().next()?;
    Some(match operation {
        OperationIr::BaseFloat(it) | OperationIr::BaseInt(it) | OperationIr::BaseBool(it) => base(it),
        OperationIr::NumericFloat(_, it) | OperationIr::NumericInt(_, it) => numeric(it),
        OperationIr::Float(_, it) => float(it),
        OperationIr::Int(it) => int(it),
        OperationIr::Bool(it) => bool(it),
        OperationIr::Module(it) => module(it),
        OperationIr::Custom(_) => "custom",
        // The queue takes activations apart. A collective needs two GPUs, and gets a dense copy as a custom operation does.
        OperationIr::Activation(_) | OperationIr::Distributed(_) => UNEXPECTED,
        OperationIr::Init(_) | OperationIr::Drop(_) => return None,
    })
}
