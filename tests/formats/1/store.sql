PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO alembic_version VALUES('0001');
CREATE TABLE artifacts (
	digest TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	data BLOB, 
	CONSTRAINT pk_artifacts PRIMARY KEY (digest)
);
INSERT INTO artifacts VALUES('sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791',127,1798200578.4307534694,X'66756e632e66756e632040646f75626c652825783a2074656e736f723c32786633323e29202d3e2074656e736f723c32786633323e207b0a20202530203d2061726974682e616464662025782c202578203a2074656e736f723c32786633323e0a202072657475726e202530203a2074656e736f723c32786633323e0a7d0a');
INSERT INTO artifacts VALUES('sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504',6265,1798200586.288047552,X'504b03042d000000000000002100c562b924ffffffffffffffff090019006d6f64756c652e6662cafe01000001001000fc11000000000000fc11000000000000fc1100000c000000495245450000000070eeffff340000000c000000bc020000e4020000e80200003003000038030000a002000040030000bc0a000000001100f40a000010000000060000006d6f64756c650000beeeffff0c00000014000000280000000500000000020202010000000500000000000000400200002c020000180200000802000001000000040000000aefffff0800000010000000060000005f5f696e697400003c000000010000000000000008000000000000000b0000000000000012000000000000001d00000000000000240000000000000027000000000000002a00000001000000350000000000000038000000010000004400000001000000490000000100000065000000010000006a00000001000000710000000100000078000000010000007f000000010000008f0000000100000094000000010000009900000001000000a600000001000000ad00000001000000b400000001000000c800000001000000cd00000001000000d600000001000000eb00000001000000f200000001000000f9000000010000000c0100000100000011010000010000001a0100000100000027010000010000002e0100000100000037010000010000003e010000010000004501000001000000520100000100000059010000010000006d01000001000000720100000100000083010000010000008a0100000100000065020000040000006c02000004000000730200000400000086020000040000008b0200000400000094020000040000009d02000004000000a402000001000000af02000004000000bf02000004000000c602000004000000dc02000004000000e702000004000000f202000004000000fd0200000000000001030000040000000a0300000400000006f1ffff020000000300000002f1ffff24000000010000000100000012f1ffff14000000020000000800000038f1ffff040000000b000000646f75626c652e6d6c69720042f1ffff030000000a000000a4010000900100007001000054010000300100000c010000f0000000d0000000b400000098000000010000008801000012000000dc050000980500005405000014050000cc0400008804000038040000e4030000a4030000640300001c030000c80200008c0200005402000010020000c80100008c0100005001000002000000e4050000c8050000030000009806000000060000e8050000080000009c060000b4060000c4060000e4060000fc060000100700003c0700004c07000018f2ffff040000000a00000021766d2e627566666572000030f2ffff040000000a0000002168616c2e66656e6365000048f2ffff040000000f0000002168616c2e65786563757461626c650064f2ffff040000000b0000002168616c2e646576696365007cf2ffff04000000130000002168616c2e636f6d6d616e645f627566666572009cf2ffff04000000100000002168616c2e6275666665725f7669657700000000bcf2ffff040000000b0000002168616c2e62756666657200d4f2ffff040000000e0000002168616c2e616c6c6f6361746f720000f0f2ffff04000000030000006936340000f3ffff0400000003000000693332000af3ffff08000000070000000300000068616c001ef3ffff200000000400000030f3ffff04000000080000003069494372445f69000000000f00000068616c2e66656e63652e61776169740056f3ffff1c0000000400000068f3ffff04000000050000003072495f720000001000000068616c2e66656e63652e637265617465000000008ef3ffff1c00000004000000a0f3ffff04000000050000003072725f490000001e00000068616c2e65786563757461626c652e6c6f6f6b75702e66756e6374696f6e0000d2f3ffff2000000004000000e4f3ffff04000000080000003072497272725f72000000001500000068616c2e65786563757461626c652e63726561746500000012f4ffff1c0000000400000024f4ffff040000000400000030695f72000000000f00000068616c2e646576696365732e6765740046f4ffff1c0000000400000058f4ffff040000000400000030765f69000000001100000068616c2e646576696365732e636f756e740000007ef4ffff240000000400000090f4ffff040000000e0000003072497272724943724949445f7600002100000068616c2e6465766963652e71756575652e657865637574652e696e646972656374000000cef4ffff2400000004000000e0f4ffff040000000c000000307249727249696949495f72000000001700000068616c2e6465766963652e71756575652e616c6c6f63610012f5ffff1c0000000400000024f5ffff0400000007000000307272725f6949001400000068616c2e6465766963652e71756572792e693634000000004ef5ffff1c0000000400000060f5ffff040000000400000030725f72000000001400000068616c2e6465766963652e616c6c6f6361746f72000000008af5ffff2c000000040000009cf5ffff04000000140000003072724969696949436944436969724949445f76000000001b00000068616c2e636f6d6d616e645f6275666665722e646973706174636800daf5ffff1c00000004000000ecf5ffff040000000700000030726969495f76002400000068616c2e636f6d6d616e645f6275666665722e657865637574696f6e5f626172726965720000000026f6ffff1c0000000400000038f6ffff040000000400000030725f76000000001b00000068616c2e636f6d6d616e645f6275666665722e66696e616c697a650066f6ffff200000000400000078f6ffff04000000080000003072696949695f72000000001900000068616c2e636f6d6d616e645f6275666665722e637265617465000000aaf6ffff1c00000004000000bcf6ffff040000000400000030725f72000000001600000068616c2e6275666665725f766965772e6275666665720000e6f6ffff2000000004000000f8f6ffff040000000a00000030727269694349445f7600001600000068616c2e6275666665725f766965772e617373657274000026f7ffff200000000400000038f7ffff040000000b0000003072494969694349445f72001600000068616c2e6275666665725f766965772e637265617465000066f7ffff200000000400000078f7ffff0400000009000000307272724969695f760000001100000068616c2e6275666665722e617373657274000000a2f7ffff0800000002000000060000005f5f696e69740000baf7ffff080000000100000006000000646f75626c650000d8f7ffff040000000400000030765f7600000000e6f7ffff08000000100000000400000030725f7200000000010000000400000006f8ffff080000002000000014000000697265652e6162692e6465636c61726174696f6e000000004600000073796e632066756e632040646f75626c652825696e707574303a2074656e736f723c32786633323e29202d3e2028256f7574707574303a2074656e736f723c32786633323e29000080f8ffff040000000400000030765f7200000000acf8ffff040000000d00000068616c2e6465766963652e6964000000c8f8ffff04000000060000006c6f63616c2a0000dcf8ffff040000001500000068616c2e65786563757461626c652e666f726d617400000000f9ffff0400000010000000766d76782d62797465636f64652d666212f9ffff6000000000000000b5040000000000000000000034f9ffff0400000023000000646f75626c655f64697370617463685f305f656c656d656e74776973655f325f6633320064f9ffff0400000006000000696e70757430000078f9ffff040000000600000074656e736f7200000300000000000000e800000008000000000001000c000400e8000000b60100000c000000000004000e000600a00200008c0300000800000000000a001600060030060000790d0d00000000000d1c00000001001000800d0100000002000d0200000003000d0300000004000c05000f080000000000000006000e08000fffffffffffffffff0a00080000000006000000018008010000000700000002805804000080050001c0050004000a0003000100038011050000000180580f0000800200028001c001000a005907000080000900ffffffffffffffffffffffffffff000002001100038002c00a000200020002000800050005000080080006000500020000c00800060000005806000080000400038001000000080000005805000080000100038000005a00010003c0790d1000000000000d0100000001000d2000002102000d030c000003000d3000000004000f020000000000000006000f080000000000000008000e0a000fffffffffffffffff0c001001800dffffffff0500080000000006000000028008020000000500000003801106000000048059020000800500ffffffffffffffff01000500008004c00200010006000000580300008000010000c00100048058080000800001000280010000801107000000058058000000800600048005c000c00800000003000000581000008000020002800a0001000080580a00008000090002800c0001c000800a000400030008000a0001000580581000008000020002800a0001000180590b000080000700ffffffffffffffffffffffff02000c0002c00c0000c0018003c00a0004c00a00080005800a00080000008811000080000300ffffffff0100030005000a0001c05401000001000000795700009001000000006401000000007959010000800600ffffffffffffffffffff0100060005c00a000800020001000600010000805a00010000c07985010005805b00001b006661696c656420746f2077616974206f6e2074696d65706f696e740000790d0100000000001000800d0e00000001000fffffffffffffffff02000d1200000004000c05000e06000f01000000000000000800100180580c00008000000001000a00470a000c00566400000005000180028006000a0007000b0006000e0007000f0079550280100035100000001000500a000c001100331000110011005711008e00000000006c0100000000798501000280420a001100580d000080010011000100038011000000000480110100000005805809000080000300038004c005c002001100120052120014001c1100140005001400571400ea0000000000002601000001000500110079110200000004801103000000058058090000800300038004c005c002001100120052120014001c1100140005001400562601000000010014001100794e0e00060012001d11000800060014002a0e0014001400331100120012001e12000600000003c0018003802a0a0008000a005664000000030003c0028014000e0015000f007985010001805710008201000000000064020000000079850200008002805b0400d50048414c2064657669636520605f5f6465766963655f3060206e6f7420666f756e64206f7220756e617661696c61626c653a202368616c2e6465766963652e7461726765743c226c6f63616c222c205b2368616c2e65786563757461626c652e7461726765743c22766d7678222c2022766d76782d62797465636f64652d6662222c207b697265652e656e636f64696e672e7265736f6c766572203d2023697265655f6370752e766d76785f656e636f64696e675f7265736f6c7665723c3e2c20756b65726e656c73203d20226e6f6e65227d3e5d3e79110200000001801103000000038058090000800300028001c0038002000000080052080004001c00000400050005001d05000600020008004e0800060000000900000000060000000280570000be02000000000003000000007911040000000180580e00008000050002c0020003c001c000c00100048009010000000700000004c0580000000000000100018009020000000500000001c05a0000798503000080028003805b01007d0048414c2064657669636520605f5f6465766963655f306020646f6573206e6f7420737570706f727420616e792076617269616e74206f662065786563757461626c652060646f75626c655f64697370617463685f30603b20617661696c61626c6520666f726d6174733a205b766d76782d62797465636f64652d66625d000000000a0008000000000004000e00140000000000000004000c0006000800040008000c000400080008000800000004000a001000040008000c002400380004000000080000000c001000140018001c0024000000200028002c0030003400000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000504b03042d00000000000000210090f781c5ffffffffffffffff25001d00646f75626c655f64697370617463685f305f766d76785f62797465636f64655f66622e6662cafe0500000000000001001000b504000000000000b504000000000000504b03042d000000000000002100f8edd765ffffffffffffffff090019006d6f64756c652e6662cafe01000001001000bc03000000000000bc03000000000000bc0300000800000049524545a4fcffff2400000009000000680100007c0100008001000070020000000011008002000010000000060000006d6f64756c650000e2fcffff0c00000010000000200000000400000000020201040000000000000000010000ec000000dc000000010000000400000024fdffff080000002c00000023000000646f75626c655f64697370617463685f305f656c656d656e74776973655f325f663332001300000001000000000000000400000000000000070000000300000012000000000000001d0000000000000024000000000000002c00000002000000370000000300000042000000030000004800000003000000510000000300000058000000030000006900000003000000710000000300000079000000030000008100000003000000880000000300000091000000030000009800000003000000f4fdffff0100000002000000f2fdffff1c000000010000000100000002feffff0c00000002000000080000000b000000646f75626c652e6d6c69720005000000800000006c000000580000003c00000014000000010000007800000001000000a000000050feffff040000001400000021766d2e6c6973743c21766d2e6275666665723e0000000074feffff040000000a00000021766d2e62756666657200008cfeffff0400000003000000693634009cfeffff040000000300000069333200acfeffff040000000300000066333200bcfeffff0400000023000000646f75626c655f64697370617463685f305f656c656d656e74776973655f325f66333200f4feffff08000000180000000f000000307272726969696969696969695f760001000000040000001cffffff08000000180000000d00000062696e64696e675f636f756e74000000010000003200000001000000000000009c00000009000000000004000a000300a0000000790c09000e00000f020000000000000002000f010000000000000004000d01000000060085000200008001801a028009000300000000801a02800600030000000180850001000280565000000000000079500000020006005706006800000000000090000000000079e033008000000600e00a060006000600e0340180000006002a000004000000565000000000000079850200008001805a0000000000000008000c00040008000600080004000a001000040008000c002400280004000000080000000c00000000001000140000000000000018001c002000240000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000504b01021e032d000000000000002100f8edd765ffffffffffffffff09001c0000000000000000000000ffffffff6d6f64756c652e666201001800bc03000000000000bc030000000000000000000000000000504b06062c000000000000002d002d0000000000000000000100000000000000010000000000000053000000000000000004000000000000504b060700000000530400000000000001000000504b0506000000000100010053000000ffffffff0000504b01021e032d000000000000002100c562b924ffffffffffffffff09001c0000000000000000000000ffffffff6d6f64756c652e666201001800fc11000000000000fc110000000000000000000000000000504b01021e032d00000000000000210090f781c5ffffffffffffffff25001c0000000000000000000000ffffffff646f75626c655f64697370617463685f305f766d76785f62797465636f64655f66622e666201001800b504000000000000b5040000000000004012000000000000504b06062c000000000000002d002d00000000000000000002000000000000000200000000000000c2000000000000005517000000000000504b060700000000171800000000000001000000504b05060000000002000200c2000000ffffffff0000');
INSERT INTO artifacts VALUES('sha256:703303c93f1dce84eb9fbab65211b54cb1d28dd42ce1ccaff572575e466190b6',8,1798200587.9844148158,X'0000004000008040');
INSERT INTO artifacts VALUES('sha256:fd36446f87108e4d25734fef64880d5cc54c795c904f1aff909e6e7583c55498',8,1798200587.9953055381,X'0719003f9b5fcb3f');
CREATE TABLE devices (
	id TEXT NOT NULL, 
	node TEXT NOT NULL, 
	facts TEXT NOT NULL, 
	is_present BOOLEAN NOT NULL, 
	health TEXT NOT NULL, 
	evidence TEXT NOT NULL, 
	is_drained BOOLEAN NOT NULL, 
	wants_check BOOLEAN NOT NULL, 
	checked_at DOUBLE, 
	CONSTRAINT pk_devices PRIMARY KEY (id)
);
INSERT INTO devices VALUES('vm/cpu','vm','{"id":"vm/cpu","kind":"cpu","name":"AMD EPYC","arch":"znver3","uri":"local-task","physical":"cpu","facts":{"machine":"x86_64","feature_changes":"+64bit,+cmov,+shstk,-mwaitx,-rdpru"},"features":["fxsr","sha","pclmul","prfchw","fma","64bit","popcnt","x87","avx","sse2","pku","adx","vaes","cx8","cx16","wbnoinvd","lzcnt","sse","aes","ssse3","sahf","rdpid","avx2","fsgsbase","clflushopt","sse4a","clzero","cmov","sse4.2","sse3","bmi","f16c","vpclmulqdq","shstk","clwb","xsavec","bmi2","xsave","rdrnd","xsaveopt","xsaves","mmx","movbe","invpcid","rdseed","sse4.1","crc32"]}',1,'healthy','',0,0,1798200586.6853854656);
INSERT INTO devices VALUES('vm/vmvx','vm','{"id":"vm/vmvx","kind":"vmvx","name":"AMD EPYC","arch":"vmvx","uri":"local-task","physical":"cpu","facts":{},"features":[]}',1,'healthy','',0,0,1798200587.9480216503);
INSERT INTO devices VALUES('vm/vulkan/llvmpipe','vm','{"id":"vm/vulkan/llvmpipe","kind":"vulkan","name":"llvmpipe (LLVM 15.0.6, 256 bits)","arch":"vp_android_baseline_2022","uri":"vulkan://GPU-6d65736132322e332e36000000000000","physical":"cpu","facts":{"driver":"Mesa 22.3.6 (LLVM 15.0.6)","software":"true"},"features":[]}',1,'unchecked','',0,0,NULL);
CREATE TABLE jobs (
	id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	state TEXT NOT NULL, 
	priority INTEGER NOT NULL, 
	submitter TEXT NOT NULL, 
	submission_key TEXT NOT NULL, 
	via_server BOOLEAN NOT NULL, 
	round INTEGER NOT NULL, 
	waiting TEXT NOT NULL, 
	submitted_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	CONSTRAINT pk_jobs PRIMARY KEY (id)
);
INSERT INTO jobs VALUES('909885f241d9','first','succeeded',1,'user','909885f241d9',0,0,'',1798200578.63768816,1798200588.1047954558);
INSERT INTO jobs VALUES('6e452d36a075','queued','queued',1,'user','6e452d36a075',0,0,'',1798200591.2403953074,NULL);
CREATE TABLE lease (
	id INTEGER NOT NULL, 
	term BIGINT NOT NULL, 
	holder TEXT NOT NULL, 
	by_server BOOLEAN NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	wanted_until DOUBLE NOT NULL, 
	pause TEXT NOT NULL, 
	CONSTRAINT pk_lease PRIMARY KEY (id)
);
INSERT INTO lease VALUES(1,1,'6c3e4e30b2e69ae3',0,0.0,0.0,'');
CREATE TABLE nodes (
	name TEXT NOT NULL, 
	term BIGINT, 
	seen_at DOUBLE NOT NULL, 
	facts TEXT NOT NULL, 
	CONSTRAINT pk_nodes PRIMARY KEY (name)
);
INSERT INTO nodes VALUES('vm',1,1798200583.3718984127,'{"name":"vm","slots":2,"memory":25273536512,"devices":[{"id":"vm/cpu","kind":"cpu","name":"AMD EPYC","arch":"znver3","uri":"local-task","physical":"cpu","facts":{"machine":"x86_64","feature_changes":"+64bit,+cmov,+shstk,-mwaitx,-rdpru"},"features":["fxsr","sha","pclmul","prfchw","fma","64bit","popcnt","x87","avx","sse2","pku","adx","vaes","cx8","cx16","wbnoinvd","lzcnt","sse","aes","ssse3","sahf","rdpid","avx2","fsgsbase","clflushopt","sse4a","clzero","cmov","sse4.2","sse3","bmi","f16c","vpclmulqdq","shstk","clwb","xsavec","bmi2","xsave","rdrnd","xsaveopt","xsaves","mmx","movbe","invpcid","rdseed","sse4.1","crc32"]},{"id":"vm/vmvx","kind":"vmvx","name":"AMD EPYC","arch":"vmvx","uri":"local-task","physical":"cpu","facts":{},"features":[]},{"id":"vm/vulkan/llvmpipe","kind":"vulkan","name":"llvmpipe (LLVM 15.0.6, 256 bits)","arch":"vp_android_baseline_2022","uri":"vulkan://GPU-6d65736132322e332e36000000000000","physical":"cpu","facts":{"driver":"Mesa 22.3.6 (LLVM 15.0.6)","software":"true"},"features":[]}],"software":{"iree 3.14.0":"f597cf07122c5948","mlir":"ddcc7160de713eaf","vmfb":"ddcc7160de713eaf","tensorflow":"28d24a6bdb6cc4e6","onnx":"fa2dd08dc8eb6a1d","tflite":"5609d25017ba999c","torch":"4a29bb493c84fde6"},"labels":{},"notes":["cuda: Error creating driver: UNAVAILABLE; CUDA driver library ''libcuda.so''/''nvcuda.dll'' not available; please ensure installed and in dynamic library search path","rocm: Error creating driver: UNAVAILABLE; HIP runtime library ''amdhip64.dll''/''libamdhip64.so'' not available: please ensure installed and in dynamic library search path","metal: this build of IREE''s runtime has no such driver"],"unusable":"","out_of_service":{}}');
CREATE TABLE properties (
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	CONSTRAINT pk_properties PRIMARY KEY (name)
);
INSERT INTO properties VALUES('artifacts','');
CREATE TABLE series (
	"key" TEXT NOT NULL, 
	recent TEXT NOT NULL, 
	CONSTRAINT pk_series PRIMARY KEY ("key")
);
INSERT INTO series VALUES('91e15f57baf8a7e7','[[1798200587.977, "2acfbbe74538", "mismatch at verify: wrong values"]]');
INSERT INTO series VALUES('15ff9b8f970bb712','[[1798200588.092, "98827b82607e", ""]]');
INSERT INTO series VALUES('d6bda155a9d07ddb','[[1798200588.092, "ae2a44507b83", ""]]');
CREATE TABLE tasks (
	id BIGINT NOT NULL, 
	shared_key TEXT, 
	step TEXT NOT NULL, 
	label TEXT NOT NULL, 
	state TEXT NOT NULL, 
	request TEXT NOT NULL, 
	answer TEXT, 
	has_failed BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	node TEXT, 
	device_id TEXT, 
	CONSTRAINT pk_tasks PRIMARY KEY (id), 
	CONSTRAINT uq_tasks_shared_key UNIQUE (shared_key)
);
INSERT INTO tasks VALUES(1,'1479134ba7db2672d4feb1603be6bd8f856e65591a9540312d602aaca3301154','import','double','done','{"software":{"iree 3.14.0":"f597cf07122c5948","mlir":"ddcc7160de713eaf"},"toolchain":null,"model":{"frontend":"mlir","name":"double.mlir","files":{"double.mlir":"sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791"},"symbol":"","import_type":null,"tags":[],"exported_names":[]},"route":"stock","pins":[],"as_text":false,"keep_dialect":false}','{"failure":null,"warnings":[],"files":{},"functions":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}],"element_types":["f32"],"name":"double.mlir","digest":"sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791","size":127,"saved":null,"code":[],"route":"","parameters":[]}',0,1798200583.425858736,'vm',NULL);
INSERT INTO tasks VALUES(2,'9c57619d388df832744efe9d445419dfa4b502b5c185501b7e3a5b29eee1fb8b','compile','double on vmvx','done','{"software":{"iree 3.14.0":"f597cf07122c5948"},"toolchain":null,"source":"double.mlir","files":{"double.mlir":"sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791"},"flags":["--iree-hal-target-device=local","--iree-hal-local-target-device-backends=vmvx","--iree-opt-level=O1"],"on":[],"functions":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}],"route":"","keep_phases":false}','{"failure":null,"warnings":[],"files":{},"digest":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","functions":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}],"code":[{"kind":"vmvx","arch":"","machine":"","features":[]}],"cost":{"seconds":0.986,"peak_memory":109178880,"size":6265,"dispatches":1}}',0,1798200585.1988079547,'vm',NULL);
INSERT INTO tasks VALUES(3,NULL,'verify','double/timed on vmvx','done','{"software":{"iree 3.14.0":""},"toolchain":null,"position":"0000000.0000.0000000|","execution":{"module":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","parameters":[],"driver":null,"calls":[{"function":{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""},"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 4","signless":false}]}],"built":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}]},"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"conversions":{},"keep_outputs":false,"random_reference":false}','{"failure":null,"warnings":[],"files":{},"compared":true,"outputs":[]}',0,1798200586.3051738739,'vm','vm/vmvx');
INSERT INTO tasks VALUES(4,NULL,'verify','double/wrong on vmvx','done','{"software":{"iree 3.14.0":""},"toolchain":null,"position":"0000000.0000.0000001|","execution":{"module":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","parameters":[],"driver":null,"calls":[{"function":{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""},"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 5","signless":false}]}],"built":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}]},"tolerance":{"rtol":0.001,"atol":null,"thresholds":null,"is_old_tool":false},"conversions":{},"keep_outputs":false,"random_reference":false}','{"failure":{"outcome":"mismatch","message":"output 0: 1 of 2 elements differs; the worst is at [1]: got 4, expected 5 (rtol 0.001, atol 0.00381)","cause":"","repeatable":false,"in_used_child":false,"from_outside":false,"is_outage":false,"is_full":false},"warnings":[],"files":{},"compared":true,"outputs":[{"type":"2xf32","artifact":"sha256:703303c93f1dce84eb9fbab65211b54cb1d28dd42ce1ccaff572575e466190b6","name":"output 0","values":"2 4"}]}',1,1798200586.3067157268,'vm','vm/vmvx');
INSERT INTO tasks VALUES(5,NULL,'verify','double/random on vmvx','done','{"software":{"iree 3.14.0":""},"toolchain":null,"position":"0000000.0000.0000002|","execution":{"module":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","parameters":[],"driver":null,"calls":[{"function":{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""},"inputs":[{"kind":"drawn","type":"2xf32","low":-1,"high":1,"seed":7,"signless":false}],"expect":null}],"built":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}]},"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"conversions":{},"keep_outputs":false,"random_reference":false}','{"failure":null,"warnings":[],"files":{},"compared":false,"outputs":[{"type":"2xf32","artifact":"sha256:fd36446f87108e4d25734fef64880d5cc54c795c904f1aff909e6e7583c55498","name":"output 0","values":"0.5003819 1.5888551"}]}',0,1798200586.3067510128,'vm','vm/vmvx');
INSERT INTO tasks VALUES(6,NULL,'benchmark','double/timed on vmvx','done','{"software":{"iree 3.14.0":""},"toolchain":null,"position":"0000000.0000.0000000|","entries":[{"execution":{"module":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","parameters":[],"driver":null,"calls":[{"function":{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""},"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":null}],"built":[{"name":"double","inputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"outputs":[{"type":"2xf32","scalar":false,"name":"","dims":[],"sizes":[],"quantized":false}],"defect":""}]},"toolchain":null,"threads":null,"mode":"sync"}],"settings":{"time":0.001,"samples":6,"mode":"sync","threads":null,"threshold":0.05,"dispatches":false,"profile":false},"reference":null}','{"failure":null,"warnings":[],"files":{},"entries":[{"failure":null,"warnings":["The machine was noisy: the samples spread by over 20%."],"files":{},"timing":{"median_ms":0.028442076923668607,"ci_low_ms":0.019985076923271314,"ci_high_ms":0.40303930769333907,"reference_ms":null,"speedup":null,"reference":null,"samples":6,"samples_ms":[0.0293695,0.322166,0.403039,0.0199851,0.0275146,0.024072],"reference_samples_ms":[],"mode":"sync","threads":2,"overhead_ms":0.0065724943819884755,"hardware":"AMD EPYC (vmvx, vmvx)","is_noisy":true,"heat":"8a0150e25ce6"}}]}',0,1798200587.8465082645,'vm','vm/vmvx');
CREATE TABLE timings (
	result_id TEXT NOT NULL, 
	program TEXT NOT NULL, 
	at DOUBLE NOT NULL, 
	series TEXT NOT NULL, 
	point TEXT NOT NULL, 
	CONSTRAINT pk_timings PRIMARY KEY (result_id)
);
INSERT INTO timings VALUES('7d0b9bba8fce83c8','double',1798200588.0954151153,'{"program":"double","case":"timed","target":"vmvx","device_id":"vm/vmvx","method":"AMD EPYC (vmvx, vmvx), sync, 2 threads","points":[],"finding":""}','{"at":"2026-12-25T12:09:48.095415Z","job":"909885f241d9","result":"7d0b9bba8fce83c8","toolchain":"3.14.0","median_ms":0.028442076923668607,"ci_low_ms":0.019985076923271314,"ci_high_ms":0.40303930769333907,"is_noisy":true,"shift":null}');
CREATE TABLE tokens (
	name TEXT NOT NULL, 
	role TEXT NOT NULL, 
	hash TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_tokens PRIMARY KEY (name), 
	CONSTRAINT uq_tokens_hash UNIQUE (hash)
);
INSERT INTO tokens VALUES('ci','submit','439d57eb43bae3cf96104b870d35927388c5a73a1ed11ca55ac86460e22b425d',1798200589.8602051735);
CREATE TABLE toolchains (
	name TEXT NOT NULL, 
	body TEXT NOT NULL, 
	CONSTRAINT pk_toolchains PRIMARY KEY (name)
);
CREATE TABLE attempts (
	task_id BIGINT NOT NULL, 
	number INTEGER NOT NULL, 
	term BIGINT NOT NULL, 
	node TEXT NOT NULL, 
	device_id TEXT, 
	started_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	outcome TEXT, 
	message TEXT, 
	command TEXT, 
	log TEXT, 
	CONSTRAINT pk_attempts PRIMARY KEY (task_id, number), 
	CONSTRAINT fk_attempts_task_id FOREIGN KEY(task_id) REFERENCES tasks (id)
);
INSERT INTO attempts VALUES(1,1,1,'vm',NULL,1798200583.4830956459,1798200585.176359415,'done',NULL,'import double.mlir with the mlir frontend, stock route','');
INSERT INTO attempts VALUES(2,1,1,'vm',NULL,1798200585.2184681892,1798200586.2510216236,'done',NULL,'iree-compile double.mlir --iree-hal-target-device=local --iree-hal-local-target-device-backends=vmvx --iree-opt-level=O1 -o module.vmfb --mlir-disable-threading','');
INSERT INTO attempts VALUES(3,1,1,'vm','vm/vmvx',1798200587.7941637039,1798200587.8088400364,'done',NULL,'call double on local-task','');
INSERT INTO attempts VALUES(4,1,1,'vm','vm/vmvx',1798200587.8002862929,1798200587.8633880615,'mismatch','output 0: 1 of 2 elements differs; the worst is at [1]: got 4, expected 5 (rtol 0.001, atol 0.00381)','call double on local-task','');
INSERT INTO attempts VALUES(5,1,1,'vm','vm/vmvx',1798200587.8650033474,1798200587.9369781016,'done',NULL,'call double on local-task','');
INSERT INTO attempts VALUES(6,1,1,'vm','vm/vmvx',1798200588.006973505,1798200588.0687921047,'done',NULL,'call double on local-task','');
CREATE TABLE device_events (
	id INTEGER NOT NULL, 
	device_id TEXT NOT NULL, 
	at DOUBLE NOT NULL, 
	what TEXT NOT NULL, 
	detail TEXT NOT NULL, 
	CONSTRAINT pk_device_events PRIMARY KEY (id), 
	CONSTRAINT fk_device_events_device_id FOREIGN KEY(device_id) REFERENCES devices (id)
);
INSERT INTO device_events VALUES(1,'vm/cpu',1798200583.3911068439,'first seen','AMD EPYC');
INSERT INTO device_events VALUES(2,'vm/vmvx',1798200583.3924174308,'first seen','AMD EPYC');
INSERT INTO device_events VALUES(3,'vm/vulkan/llvmpipe',1798200583.392737627,'first seen','llvmpipe (LLVM 15.0.6, 256 bits) Mesa 22.3.6 (LLVM 15.0.6)');
INSERT INTO device_events VALUES(4,'vm/cpu',1798200586.6870245933,'healthy','');
INSERT INTO device_events VALUES(5,'vm/vmvx',1798200587.776371479,'healthy','');
CREATE TABLE job_artifacts (
	job_id TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	CONSTRAINT pk_job_artifacts PRIMARY KEY (job_id, digest), 
	CONSTRAINT fk_job_artifacts_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO job_artifacts VALUES('909885f241d9','sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791');
INSERT INTO job_artifacts VALUES('6e452d36a075','sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791');
CREATE TABLE job_findings (
	job_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	sites TEXT NOT NULL, 
	CONSTRAINT pk_job_findings PRIMARY KEY (job_id, "key"), 
	CONSTRAINT fk_job_findings_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
CREATE TABLE job_tasks (
	job_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	task_id BIGINT NOT NULL, 
	cached BOOLEAN NOT NULL, 
	CONSTRAINT pk_job_tasks PRIMARY KEY (job_id, "key"), 
	CONSTRAINT fk_job_tasks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id), 
	CONSTRAINT fk_job_tasks_task_id FOREIGN KEY(task_id) REFERENCES tasks (id)
);
INSERT INTO job_tasks VALUES('909885f241d9','1479134ba7db2672d4feb1603be6bd8f856e65591a9540312d602aaca3301154',1,0);
INSERT INTO job_tasks VALUES('909885f241d9','9c57619d388df832744efe9d445419dfa4b502b5c185501b7e3a5b29eee1fb8b',2,0);
INSERT INTO job_tasks VALUES('909885f241d9','9d0fe6088b8a19f9d0baf77fd1b725ad7689599e77f6aef034c2296fd4833b94',3,0);
INSERT INTO job_tasks VALUES('909885f241d9','2f7a156fcfab188b264e41432c22f932cedd8c0727f33a3826f2c0ed0e566045',4,0);
INSERT INTO job_tasks VALUES('909885f241d9','e67424766099f8244d0189599df250c124541b63283f64f3506fcbea82966345',5,0);
INSERT INTO job_tasks VALUES('909885f241d9','c13a7508eec12e700fc299f9f213d4599f8b8a12776231f08b4ec6546c02b0d8',6,0);
CREATE TABLE replaced_results (
	id TEXT NOT NULL, 
	round INTEGER NOT NULL, 
	job_id TEXT NOT NULL, 
	body TEXT NOT NULL, 
	CONSTRAINT pk_replaced_results PRIMARY KEY (id, round), 
	CONSTRAINT fk_replaced_results_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
CREATE TABLE results (
	id TEXT NOT NULL, 
	job_id TEXT NOT NULL, 
	position TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	as_expected BOOLEAN NOT NULL, 
	task_ids TEXT NOT NULL, 
	body TEXT NOT NULL, 
	CONSTRAINT pk_results PRIMARY KEY (id), 
	CONSTRAINT fk_results_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO results VALUES('860834c44a494689','909885f241d9','0000000.0000.0000001|','mismatch',1,'[1, 2, 4]','{"id":"860834c44a494689","program":"double","case":"wrong","target":"vmvx","arch":"vmvx","toolchain":"3.14.0","outcome":"mismatch","step":"verify","as_expected":true,"listed":"verify","message":"output 0: 1 of 2 elements differs; the worst is at [1]: got 4, expected 5 (rtol 0.001, atol 0.00381)","cause":"wrong values","node":"vm","device_id":"vm/vmvx","artifact":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","outputs":[{"type":"2xf32","artifact":"sha256:703303c93f1dce84eb9fbab65211b54cb1d28dd42ce1ccaff572575e466190b6","name":"output 0","values":"2 4"}],"compile":{"seconds":0.986,"peak_memory":109178880,"size":6265,"dispatches":1}}');
INSERT INTO results VALUES('178894683ce9293a','909885f241d9','0000000.0000.0000002|','ran',1,'[1, 2, 5]','{"id":"178894683ce9293a","program":"double","case":"random","target":"vmvx","arch":"vmvx","toolchain":"3.14.0","outcome":"ran","step":"verify","as_expected":true,"node":"vm","device_id":"vm/vmvx","artifact":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","outputs":[{"type":"2xf32","artifact":"sha256:fd36446f87108e4d25734fef64880d5cc54c795c904f1aff909e6e7583c55498","name":"output 0","values":"0.5003819 1.5888551"}],"compile":{"seconds":0.986,"peak_memory":109178880,"size":6265,"dispatches":1}}');
INSERT INTO results VALUES('7d0b9bba8fce83c8','909885f241d9','0000000.0000.0000000|','passed',1,'[1, 2, 3, 6]','{"id":"7d0b9bba8fce83c8","program":"double","case":"timed","target":"vmvx","arch":"vmvx","toolchain":"3.14.0","outcome":"passed","step":"benchmark","as_expected":true,"warnings":["The machine was noisy: the samples spread by over 20%."],"node":"vm","device_id":"vm/vmvx","artifact":"sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504","timing":{"median_ms":0.028442076923668607,"ci_low_ms":0.019985076923271314,"ci_high_ms":0.40303930769333907,"samples":6,"samples_ms":[0.0293695,0.322166,0.403039,0.0199851,0.0275146,0.024072],"threads":2,"overhead_ms":0.0065724943819884755,"hardware":"AMD EPYC (vmvx, vmvx)","is_noisy":true,"heat":"8a0150e25ce6"},"compile":{"seconds":0.986,"peak_memory":109178880,"size":6265,"dispatches":1}}');
CREATE TABLE task_artifacts (
	task_id BIGINT NOT NULL, 
	digest TEXT NOT NULL, 
	CONSTRAINT pk_task_artifacts PRIMARY KEY (task_id, digest), 
	CONSTRAINT fk_task_artifacts_task_id FOREIGN KEY(task_id) REFERENCES tasks (id)
);
INSERT INTO task_artifacts VALUES(1,'sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791');
INSERT INTO task_artifacts VALUES(2,'sha256:0c05be0b388aa9c283704443f6b6c1daaaecc78b07657bfa0f6aa729c0da5504');
INSERT INTO task_artifacts VALUES(4,'sha256:703303c93f1dce84eb9fbab65211b54cb1d28dd42ce1ccaff572575e466190b6');
INSERT INTO task_artifacts VALUES(5,'sha256:fd36446f87108e4d25734fef64880d5cc54c795c904f1aff909e6e7583c55498');
CREATE TABLE job_definitions (
	job_id TEXT NOT NULL, 
	body TEXT NOT NULL, 
	CONSTRAINT pk_job_definitions PRIMARY KEY (job_id), 
	CONSTRAINT fk_job_definitions_job_id FOREIGN KEY(job_id) REFERENCES jobs (id)
);
INSERT INTO job_definitions VALUES('909885f241d9','{"name":"first","priority":1,"cache":true,"import_only":false,"keep_outputs":false,"targets":[{"name":"vmvx","device":"vmvx","arch":null,"flags":["--iree-opt-level=O1"],"files":{},"on":{},"spread":"any","run":true,"toolchain":"3.14.0","compile_on":{},"driver":null,"warnings":[],"wheels":{},"variant":null,"against":null,"stock":false,"thresholds":null,"implied":false}],"programs":[{"name":"double","model":{"frontend":"mlir","name":"double.mlir","files":{"double.mlir":"sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791"},"symbol":"","import_type":null,"tags":[],"exported_names":[]},"flags":[],"files":{},"parameters":[],"cases":[{"name":"timed","calls":[{"function":null,"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 4","signless":false}],"dynamic_size":2}],"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":{"time":0.001,"samples":6,"mode":"sync","threads":null,"threshold":0.05,"dispatches":false,"profile":false},"xfail":{},"problem":""},{"name":"wrong","calls":[{"function":null,"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 5","signless":false}],"dynamic_size":2}],"tolerance":{"rtol":0.001,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":null,"xfail":{"vmvx":"verify"},"problem":""},{"name":"random","calls":[{"function":"double","inputs":[{"kind":"drawn","type":"2xf32","low":-1,"high":1,"seed":7,"signless":false}],"expect":null,"dynamic_size":2}],"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":null,"xfail":{},"problem":""}],"benchmark":null,"xfail":{},"targets":[],"limits":{"compile_timeout":600.0,"run_timeout":30.0,"device_timeout":0.0,"memory":4294967296},"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"keep_ir":[],"skip":{},"against":null,"problem":"","driver":null,"warnings":[]}]}');
INSERT INTO job_definitions VALUES('6e452d36a075','{"name":"queued","priority":1,"cache":true,"import_only":false,"keep_outputs":false,"targets":[{"name":"vmvx","device":"vmvx","arch":null,"flags":["--iree-opt-level=O1"],"files":{},"on":{},"spread":"any","run":true,"toolchain":"3.14.0","compile_on":{},"driver":null,"warnings":[],"wheels":{},"variant":null,"against":null,"stock":false,"thresholds":null,"implied":false}],"programs":[{"name":"double","model":{"frontend":"mlir","name":"double.mlir","files":{"double.mlir":"sha256:427b9017985fe32382e883c83476023ce175a6352bf9a44fb5a188cd0dad6791"},"symbol":"","import_type":null,"tags":[],"exported_names":[]},"flags":[],"files":{},"parameters":[],"cases":[{"name":"timed","calls":[{"function":null,"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 4","signless":false}],"dynamic_size":2}],"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":{"time":0.001,"samples":6,"mode":"sync","threads":null,"threshold":0.05,"dispatches":false,"profile":false},"xfail":{},"problem":""},{"name":"wrong","calls":[{"function":null,"inputs":[{"kind":"written","type":"2xf32","values":"1 2","signless":false}],"expect":[{"kind":"written","type":"2xf32","values":"2 5","signless":false}],"dynamic_size":2}],"tolerance":{"rtol":0.001,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":null,"xfail":{"vmvx":"verify"},"problem":""},{"name":"random","calls":[{"function":"double","inputs":[{"kind":"drawn","type":"2xf32","low":-1,"high":1,"seed":7,"signless":false}],"expect":null,"dynamic_size":2}],"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"benchmark":null,"xfail":{},"problem":""}],"benchmark":null,"xfail":{},"targets":[],"limits":{"compile_timeout":600.0,"run_timeout":30.0,"device_timeout":0.0,"memory":4294967296},"tolerance":{"rtol":null,"atol":null,"thresholds":null,"is_old_tool":false},"keep_ir":[],"skip":{},"against":null,"problem":"","driver":null,"warnings":[]}]}');
CREATE INDEX ix_devices_node ON devices (node);
CREATE INDEX ix_jobs_name_submitted_at ON jobs (name, submitted_at);
CREATE INDEX ix_jobs_state_submitted_at ON jobs (state, submitted_at);
CREATE INDEX ix_jobs_submitted_at ON jobs (submitted_at);
CREATE UNIQUE INDEX ix_jobs_submitter_submission_key ON jobs (submitter, submission_key);
CREATE INDEX ix_tasks_state ON tasks (state);
CREATE INDEX ix_timings_program_at ON timings (program, at);
CREATE INDEX ix_device_events_device_id ON device_events (device_id);
CREATE INDEX ix_job_artifacts_digest ON job_artifacts (digest);
CREATE INDEX ix_job_tasks_task_id ON job_tasks (task_id);
CREATE INDEX ix_results_job_id_as_expected ON results (job_id, as_expected);
CREATE UNIQUE INDEX ix_results_job_id_position ON results (job_id, position);
CREATE INDEX ix_task_artifacts_digest ON task_artifacts (digest);
COMMIT;
