---
GlowToolsVersion: 'glow-onnxifi 0.1.0'
FormatVersion: 1
...
---
GraphPreLowerHash: 0xD56A95870732467B
...
---
- NodeOutputName: 'b:0'
  Min: 0
  Max: 3.0945768
  Histogram: [ 67, 56, 49, 50, 33, 23, 14, 5 ]
- NodeOutputName: 'c:0'
  Min: -3.1705134
  Max: 3.1170466
  Histogram: [ 12, 22, 58, 161, 180, 41, 13, 6 ]
- NodeOutputName: 'h:0'
  Min: -1.7107202
  Max: 0.92577
  Histogram: [ 1, 5, 9, 11, 16, 59, 34, 9 ]
  ChannelRanges: [ [-1.0922605, 0.92577], [0, 0.2657582], [-0.7797331, 0], [0, 0.21924317], [0, 0.6336777], [-0.26848313, 0.43474203], [-1.3138224, 0.36524555], [-1.7107202, 0.6357362] ]
- NodeOutputName: 'x:0'
  Min: -0.9999902
  Max: 0.99991184
  Histogram: [ 66, 29, 24, 24, 23, 26, 29, 66 ]
...
