"""Half-precision attention for sm_90, in Gluon: one warp loads by TMA while warpgroups multiply."""
