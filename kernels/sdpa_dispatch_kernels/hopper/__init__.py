"""Half-precision attention for sm_90, in Gluon: a producer warp loads by TMA while consumer warpgroups compute."""
