include "body/exports.pxi"
